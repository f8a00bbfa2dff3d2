"""The settings of the history checks."""

from tapeduck.store.settings import Section


class CheckSettings(Section):
    pass
