"""Who a request is from."""

from typing import NamedTuple

Path = tuple[str, ...]  # the start of (group, account, user)


class Principal(NamedTuple):
    """The key for shares, limits, caches and ownership. Each level lies within the one before it."""

    group: str  # has a fair share: "group:NAME", or the account where there is no group
    account: str  # has limits: "key:NAME", "ip:ADDRESS", or the member whose keys all count as one
    user: str  # a hash of the user behind a per_user key; else empty
    person: str  # has privacy: owns what is stored and cached. No name stands for it

    @property
    def user_scope(self) -> str:
        """The scope of the narrowest limits. Whoever names no user stands for the whole account."""
        return f"{self.account}|{self.user}" if self.user else self.account

    @property
    def is_batch(self) -> bool:
        return self.account.startswith("batch:")

    def in_batch(self) -> "Principal":
        """The same, with a share and counts of its own, so that a batch uses up nothing that live work needs."""
        return self._replace(group=f"batch:{self.group}", account=f"batch:{self.account}")
