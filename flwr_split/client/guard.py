"""Notices changes to an attached model that its recorded code or its body would not see."""

from typing import Any

import torch
from torch import Tensor, nn

from flwr_split.client.standins import StandIn
from flwr_split.cut import Program
from flwr_split.cut.graph import Attribute, count_hooks, hook_tables
from flwr_split.cut.inspection import attributes, freeze, is_layer
from flwr_split.errors import SplitError


class Guard:
    """Remembers the attributes, submodules and hooks that the cut took for granted."""

    def __init__(self, modules: dict[str, nn.Module], program: Program) -> None:
        self._modules = modules
        self._same: dict[Attribute, tuple[dict[str, Any], Any]] = {}
        self._equal: dict[Attribute, Any] = {}
        self._tensors: dict[Attribute, tuple[Tensor, int, Tensor]] = {}
        self._hooks: list[tuple[str, list[dict[int, Any]], int]] = []
        self._hidden: list[tuple[nn.Module, str, Any]] = []
        self._outside, self._names = program.outside, program.names_read
        self._tables: list[tuple[str, dict[str, Any], set[str]]] = []
        for path, module in modules.items():
            if path in program.client_modules:
                continue
            for table in (module._modules, module._parameters):
                self._same |= {Attribute(path, n): (table, value) for n, value in table.items()}
            if not is_layer(module):
                self._tables.append((path, vars(module), set(vars(module))))
            if path:  # The model's own hooks still run.
                self._hooks.append((path, hook_tables(module), count_hooks(module)))
            for name, value in attributes(module).items():
                place = Attribute(path, name)
                if isinstance(value, Tensor):
                    if path in program.body_modules or place in program.body_attributes:
                        self._tensors[place] = (value, value._version, value.detach().clone())
                elif path in program.body_modules or name in program.names_read:
                    self._equal[place] = freeze(value)
                    if isinstance(value, int | float | str | tuple | None):
                        self._same[place] = (vars(module), value)
        self._mutable = [place for place in self._equal if place not in self._same]

    def check(self) -> None:
        """Raise if anything has changed."""
        suspects = [p for p, (table, value) in self._same.items() if table.get(p.name) is not value]
        changed = [
            place.key
            for place in suspects + self._mutable
            if place not in self._equal or freeze(self._value(place)) != self._equal[place]
        ]
        changed += [name for table, name, value in self._outside if table.get(name) != value]
        for path, table, known in self._tables:
            added = table.keys() - known if len(table) > len(known) else ()
            places = (Attribute(path, name) for name in added if name in self._names)
            changed += [p.key for p in places if p not in self._same and p.name != "forward"]
        hooked = ((path, count) for path, tables, count in self._hooks if count or any(tables))
        changed += [path for path, count in hooked if count_hooks(self._modules[path]) != count]
        for place, (tensor, version, values) in self._tensors.items():
            now = self._value(place)
            if now is not tensor or now._version != version:
                if not (isinstance(now, Tensor) and torch.equal(now.to(values), values)):
                    changed.append(place.key)
                else:  # It has only moved to another device.
                    self._tensors[place] = (now, now._version, values)
        if changed:
            raise SplitError(
                f"{changed[0]!r} was changed or hooked after attach, which a cut model cannot "
                "follow: do that before attach and to the server's model too, or move the "
                "layer into the head or tail."
            )

    def hide(self, path: str, name: str) -> None:
        """Put a stand-in where the body has changed its own copy of an attribute."""
        module, place = self._modules[path], Attribute(path, name)
        table: dict[str, Any] = module._buffers if name in module._buffers else vars(module)
        self._hidden.append((module, name, table.get(name)))
        table[name] = StandIn(torch.empty(()), key=place.key)
        self._same[place] = (table, table[name])
        self._equal.pop(place, None)
        self._tensors.pop(place, None)
        self._mutable = [other for other in self._mutable if other != place]

    def undo(self) -> None:
        """Put back what was hidden."""
        for module, name, value in self._hidden:
            setattr(module, name, value)

    def _value(self, place: Attribute) -> Any:
        return getattr(self._modules[place.module], place.name, None)
