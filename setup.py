"""Everything else is in pyproject.toml."""

from setuptools import Distribution, setup


class WithEditableData(Distribution):
    """An editable install asks for data files, here opkiln.pth, by a name that setuptools does not define."""

    has_data = Distribution.has_data_files


setup(distclass=WithEditableData)
