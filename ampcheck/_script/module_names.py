"""Names the modules that are running. Hooks would change what some modules do."""

from typing import Any

from torch.utils.weak import WeakIdKeyDictionary


class ModuleNames:
    def __init__(self) -> None:
        self._names = WeakIdKeyDictionary()

    def name(self, modules: list[Any]) -> str:
        """The path of the first of `modules`, which is the stack of them, innermost first."""
        module, *outer = modules
        if module not in self._names:
            within = self.name(outer) if outer else None
            if module not in self._names:  # the outermost, or one that its caller does not own
                self._name_submodules(module, within)
        return str(self._names[module])

    def _name_submodules(self, root: Any, within: str | None) -> None:
        own = f"{within}.{type(root).__name__}" if within else type(root).__name__
        for path, module in root.named_modules():
            # A path such as `0.1` says too little alone.
            alone = path and not within and not path[0].isdigit()
            self._names.setdefault(module, path if alone else f"{own}.{path}" if path else own)
