"""GSFL with new groups in every round, so that no group keeps its clients' bias."""

from flwr_split.strategies import Lane, SplitStrategy


class Regrouped(SplitStrategy):
    """Random groups of `size` clients do split learning in parallel, and are then averaged."""

    size = 3

    def lanes(self, server_round, clients):
        """Deal the round's clients into groups."""
        order = self.shuffled(clients, "groups", server_round)
        return [Lane(order[start : start + self.size]) for start in range(0, len(order), self.size)]
