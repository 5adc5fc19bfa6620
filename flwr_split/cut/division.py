"""Divides a graph's nodes among head, body and tail, or says why a cut cannot work."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from flwr_split.cut.calls import Calls
from flwr_split.cut.exposure import MAY_CROSS, MIXES_IN_WEIGHTS
from flwr_split.cut.graph import Attribute, Graph, Node, Reference, nodes_in
from flwr_split.cut.inspection import first_keys
from flwr_split.cut.refusals import leak_of, refuse_shared
from flwr_split.errors import CutError
from flwr_split.nested import find

HEAD, BODY, TAIL = range(3)


@dataclass
class Division:
    """Where each node runs, and what crosses."""

    stages: tuple[list[Node], list[Node], list[Node]]
    up: list[Node]
    down: list[Node]
    changed_by_body: list[Node]
    body_keys: set[str]
    client_keys: set[str]
    tail_keys: set[str]
    side_inputs: list[str]


class Analysis:
    """The facts about a graph that hold for every cut of it."""

    def __init__(self, graph: Graph, model: nn.Module) -> None:
        self.graph = graph
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._keys = first_keys(model)
        self._weights = {self._keys.get(id(weight)) for weight in model.parameters()}
        self._state = {node: self._state_in(node.attributes, node.module) for node in graph.nodes}
        self._output_nodes = nodes_in(graph.output)
        self.calls = Calls(model, graph.calls, graph.obstacles)
        self.last_use = {source: node.index for node in graph.nodes for source in node.inputs}
        self.last_use |= dict.fromkeys(self._output_nodes, len(graph.nodes))
        self.memory: dict[Node, Node] = {}  # The first node whose memory a node may share.
        self.writes: dict[Node, list[Node]] = defaultdict(list)  # By memory.
        for node in graph.nodes:
            self.memory[node] = next((self.memory[source] for source in node.aliases), node)
            for changed in node.changes:
                self.writes[self.memory[changed]].append(node)
        self._raw, self._side = self._follow_inputs()
        self.learned: set[Node] = set()  # The nodes whose values depend on a weight.
        for node in (node for node in graph.nodes if not node.reads_only_sizes):
            if self._state[node] & self._weights or not self.learned.isdisjoint(node.inputs):
                self.learned |= {node, *node.changes}
        self._leads_to_weights: set[Node] = set()
        for node in reversed(graph.nodes):
            written = (self.memory[changed] for changed in node.changes)
            if self._state[node] & self._weights or self._leads_to_weights & {node, *written}:
                self._leads_to_weights |= {node, *node.inputs, self.memory[node]}

    def divide(self, cut: str | None, tail: str | None) -> Division:
        """Divide the graph. Without a cut, it is all head."""
        nodes = self.graph.nodes
        head_end, tail_start = self.calls.window(cut, tail, len(nodes))
        tail_start = self._start_of_loss(nodes[head_end:tail_start], tail_start)
        stage: dict[Node, int] = {}
        for node in nodes:
            stage[node] = (node.index >= head_end) + (node.index >= tail_start)
            if self._can_run_early(node):
                stage[node] = max((stage[source] for source in node.inputs), default=stage[node])
        head, body, rest = ([node for node in nodes if stage[node] == part] for part in range(3))

        def writes(node: Node, part: int) -> bool:
            return any(stage[writer] == part for writer in self.writes.get(self.memory[node], ()))

        for_body = {source for node in body for source in node.inputs}
        for_tail = {source for node in rest for source in node.inputs} | set(self._output_nodes)
        up = [node for node in head if node in for_body]
        changed = [node for node in up if writes(node, BODY)]
        down = [node for node in changed + body if node in for_tail]
        kept = [node for node in head if node in for_tail and node not in down]
        for part, crossing in ((BODY, up), (TAIL, down)):
            for node in crossing:
                twins = [n for n in crossing + kept if self.memory[n] is self.memory[node]]
                if len(twins) > 1 and writes(node, part):
                    raise CutError("an in-place operation changes one of two views that it parts")

        direct = [r for r in find(self.graph.output, Reference) if isinstance(r, Attribute)]
        body_state = set().union(*(self._state[node] for node in body))
        tail_state = set().union(*(self._state[node] for node in rest))
        client_state = tail_state.union(self._state_in(direct), *(self._state[n] for n in head))
        if cut is not None and not body_state & self._weights:
            raise CutError("it leaves no weights for the server")
        refuse_shared(body_state & client_state)
        if leaked := set().union(*(self._raw[node] for node in up)):
            raise CutError(f"{leak_of(leaked)}{self._obstacle_among(head)}")
        side = sorted(set().union(*(self._side[node] for node in up)))
        state = (body_state, client_state, tail_state)
        return Division((head, body, rest), up, down, changed, *state, side)

    def _start_of_loss(self, body: list[Node], end: int) -> int:
        """Keep on the client the use of a mask that no layer follows: it may well be a label."""
        for place, node in enumerate(body):
            if self._side[node] and not (
                node in self._leads_to_weights or self._can_run_early(node)
            ):
                if any(self._state[later] for later in body[place:]):
                    raise CutError(leak_of(n.removeprefix("a mask of ") for n in self._side[node]))
                return node.index
        return end

    def _state_in(
        self, attributes: Iterable[Attribute], owner: nn.Module | None = None
    ) -> set[str]:
        tensors: list[Tensor] = [getattr(self._modules[a.module], a.name) for a in attributes]
        if owner is not None:
            tensors += [*owner.parameters(), *owner.buffers()]
        return {self._keys[id(tensor)] for tensor in tensors if id(tensor) in self._keys}

    def _can_run_early(self, node: Node) -> bool:
        """Sizes and masks are taken where the tensor is, so that it need not travel for them."""
        if node.attributes or self.writes.get(node):
            return False
        if node.name == "getitem" and isinstance(node.args[1], str):
            return True
        if node.name in ("eq", "ne") and node not in self.learned:
            return not any(self.writes.get(self.memory[source]) for source in node.inputs)
        reshaped = (w.name.endswith("_") for s in node.inputs for w in self.writes.get(s, ()))
        return node.reads_only_sizes and not any(reshaped)

    def _follow_inputs(self) -> tuple[dict[Node, set[str]], dict[Node, set[str]]]:
        """Find the private inputs, and the masks and the like, whose values each node shows."""
        raw: dict[Node, set[str]] = {}
        side: dict[Node, set[str]] = {}
        weights: set[Node] = set()  # Computed from weights alone.
        from_input: set[Node] = set()
        for node in self.graph.nodes:
            raw[node] = set().union(*(raw[source] for source in node.inputs))
            side[node] = set().union(*(side[source] for source in node.inputs))
            own_weights = bool(self._state[node] & self._weights)
            weighted = own_weights or any(source in weights for source in node.inputs)
            key = node.args[1] if node.name == "getitem" else None
            if node.kind == "input":
                may_cross = node.index > 0 and MAY_CROSS.fullmatch(node.name)
                (side if may_cross else raw)[node].add(node.name)
            elif node.reads_only_sizes or (
                weighted and (node.kind == "layer" or MIXES_IN_WEIGHTS.fullmatch(node.name))
            ):
                raw[node], side[node] = set(), set()
            elif raw[node] and isinstance(key, str) and MAY_CROSS.fullmatch(key):
                raw[node], side[node] = set(), {key}
            elif node.name in ("eq", "ne") and len(node.inputs) == 1 and not node.attributes:
                raw[node], side[node] = set(), side[node] | {f"a mask of {n}" for n in raw[node]}
            if node.kind == "input" or (not node.reads_only_sizes and from_input & {*node.inputs}):
                from_input.add(node)
            elif weighted and not node.reads_only_sizes:
                weights.add(node)
            for changed in node.changes if node.kind != "block" else ():
                for twin in (n for n in raw if self.memory[n] is self.memory[changed]):
                    raw[twin] = raw[twin] | raw[node]
        return raw, side

    def _obstacle_among(self, nodes: list[Node]) -> str:
        for node in nodes:
            if node.kind == "block" and self._raw[node]:
                obstacle = self.graph.obstacles[node.target]
                return f", as far as can be seen: {node.target!r} {obstacle}"
        return ""
