"""`sysconfig`, made safe for threads. Import it from here.

Before Python 3.12 it publishes its table of variables empty and then fills it, so a second thread reads None, as
ninja's package does when it is imported. An import runs once and makes other threads wait, so the table is filled here.
"""

import sysconfig

__all__ = ["sysconfig"]

sysconfig.get_config_vars()
