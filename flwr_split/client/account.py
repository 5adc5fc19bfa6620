"""A turn's side of the privacy ledger."""

from collections.abc import Callable

from flwr_split.client.site import Site
from flwr_split.errors import SplitError
from flwr_split.messages import Ticket
from flwr_split.privacy.accounting import Spending
from flwr_split.privacy.dp_sgd import Budget
from flwr_split.randomness import holding


class BudgetSpent(BaseException):
    """Ends a turn that cannot take a single step."""


class Account:
    """Enters spending before it happens, and tells the server the ε that results."""

    def __init__(
        self, site: Site, ticket: Ticket, budget: Budget, announce: Callable[[float], None]
    ) -> None:
        self.site = site
        self._plan = f"{ticket.place.run}:{ticket.rounds}"
        self._announce = announce
        with holding(None):
            self._ledger = site.ledger(budget)
            self.epsilon = self._ledger.epsilon()
        if ticket.has_spent and not self.epsilon:
            raise SplitError(
                "This site's privacy ledger has lost what this run has spent: restore the site's "
                "store. On a Ray cluster, put the run's directory on a shared disk."
            )

    def noise(self, planned: Spending) -> float:
        """Return the noise at which the planned steps spend the budget."""
        with holding(None):
            noise = self._ledger.noise(self._plan, planned)
        if noise is None:
            raise BudgetSpent
        return noise

    def spend(self, wanted: Spending) -> int:
        """Enter as many of the steps as the budget allows, and return their number."""
        with holding(None):
            steps = self._ledger.spend(self._plan, wanted)
            self.epsilon = self._ledger.epsilon()
        self._announce(self.epsilon)
        return steps

    def refund(self, unused: Spending) -> None:
        """Take back steps that were not taken."""
        with holding(None):
            self._ledger.refund(self._plan, unused)
            self.epsilon = self._ledger.epsilon()
