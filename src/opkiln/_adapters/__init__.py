"""Each framework's adapter. They are found through the entry points `opkiln.adapters`, like anyone else's."""
