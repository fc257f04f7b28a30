"""The ledger and all that feeds it, for one site."""

from __future__ import annotations

from dispatcher.engine.ledger.audit import Audit
from dispatcher.engine.ledger.ledger import Ledger
from dispatcher.engine.ledger.marks import Marks
from dispatcher.engine.ledger.noticing import Noticer
from dispatcher.engine.ledger.scopes import Scopes
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.record.state import State


class Books:
    def __init__(self, session: Session, target: Target, first: Books | None = None) -> None:
        """All sites share the ledger of the `first`."""
        self.ledger: Ledger = first.ledger if first else Ledger(session)
        self.scopes: Scopes = first.scopes if first else Scopes(session)
        self.marks = Marks(session, target)
        self.noticer = Noticer(session, target.context, self.ledger)
        self.audit = Audit(session, self.marks, self.scopes, self.noticer)

    def meet(self, neighbours: list[State]) -> None:
        """The work dir's other records, as far as they bear on the tasks that are being admitted."""
        self.ledger.set_neighbours(neighbours)
        self.scopes.meet(neighbours)
