"""Moves each write to an input up to where its value is made.

AOTAutograd leaves the writes at the graph's end. If a fallback lies between, the new value would be a whole
copy that one program makes and another stores, though one row of a cache may be all that changed.
"""

from torch.fx import Graph, Node

from wick._compile import nodes


def hoist(graph: Graph) -> None:
    writes = [node for node in graph.nodes if nodes.is_write(node)]
    for write in writes:
        write.replace_all_uses_with(nodes.first_input(write))
    if any(nodes.mutates(node) and not nodes.is_write(node) for node in graph.nodes):
        return
    place = {node: (index, 0) for index, node in enumerate(graph.nodes)}
    for count, write in enumerate(writes, 1):
        target, value = write.args[:2]
        assert isinstance(target, Node)
        if not isinstance(value, Node) or nodes.owner(value).op == "placeholder":
            continue
        earlier = [reader for reader in nodes.readers(target) if place[reader] < place[write]]
        anchor = max([value, *earlier], key=place.__getitem__)
        while nodes.is_write(anchor.next) and anchor.next is not write:
            anchor = anchor.next
        anchor.append(write)
        place[write] = (place[anchor][0], count)
        if _can_stand_for(target, value):
            for user in [
                user for user in value.users if place[user] > place[write] and not nodes.is_write(user)
            ]:
                user.replace_input_with(value, target)


def _can_stand_for(target: Node, value: Node) -> bool:
    """Whether, after the write, the input is as good as the value and need not be kept twice."""
    old, new = nodes.example(target), nodes.example(value)
    return (
        nodes.fills_storage(old)
        and nodes.fills_storage(new)
        and nodes.meta_of(old) == nodes.meta_of(new)
        and nodes.is_static(old)
        and old.device == new.device
        and sum(nodes.is_write(user) and nodes.first_input(user) is target for user in target.users) == 1
        and not any(reader.op == "output" for reader in nodes.readers(value))
    )
