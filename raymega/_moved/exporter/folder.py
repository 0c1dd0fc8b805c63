"""The released home of what `raymega.export` returns."""

from raymega.weights.export.folder import Exported as Exported
