"""The op catalogue, written in the public op language. Import its ops from `opkiln.ops`."""

if __name__ == "kernels":
    # Python was started in a checkout's root, where this folder hides the `kernels` that transformers needs.
    import sys
    from importlib import machinery, util
    from pathlib import Path

    _elsewhere = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parents[1]]
    _spec = machinery.PathFinder.find_spec(__name__, _elsewhere)
    if _spec is None or _spec.loader is None:
        raise ModuleNotFoundError("No module named 'kernels'; this folder is opkiln.kernels", name=__name__)
    sys.modules[__name__] = util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
