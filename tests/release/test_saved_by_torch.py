"""Programs that torch saved with the release's operators in them load with today's code."""

import pytest

import saved_programs
from release.environments import current, released

pytestmark = pytest.mark.release


@pytest.mark.parametrize(
    ("names", "ways"),
    [(["catalogue", "own", "loaded"], ["export"]), (["catalogue"], ["trace", "package"])],
    ids=["export", "trace and package"],
)
def test_they_load_and_run(tmp_path, names, ways):
    arguments = f"({str(tmp_path)!r}, {names}, {ways})"
    released("-c", f"import saved_programs; saved_programs.save{arguments}", folder=tmp_path).finish()
    current("-c", f"import saved_programs; saved_programs.load_and_run{arguments}", folder=tmp_path).finish()
    saved_programs.assert_all_ran_rightly(tmp_path, names, ways)
