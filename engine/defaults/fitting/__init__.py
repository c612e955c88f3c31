"""`fit`, which trains objects that the user has built with a `DefaultTrainer`."""

from .api import fit as fit
