"""Removal of clients from a trained model: `forget`, its methods, and the transforms in them."""

from fedjax_unlearn.unlearning.forget import forget
from fedjax_unlearn.unlearning.methods.ascent import ascent, fedosd
from fedjax_unlearn.unlearning.methods.auto import auto
from fedjax_unlearn.unlearning.methods.baselines import add_noise, drop, reset_rows, retrain
from fedjax_unlearn.unlearning.methods.coupled import coupled
from fedjax_unlearn.unlearning.methods.fedrecovery import fedrecovery, fedrecovery_residual
from fedjax_unlearn.unlearning.methods.forget_losses import grad_diff, neggrad_plus, npo, simnpo
from fedjax_unlearn.unlearning.methods.rebuilding import federaser, fedrecover
from fedjax_unlearn.unlearning.methods.recovering import fedquit, finetune, negate, puf
from fedjax_unlearn.unlearning.methods.residual import residual
from fedjax_unlearn.unlearning.methods.secant import secant
from fedjax_unlearn.unlearning.methods.staggered import staggered
from fedjax_unlearn.unlearning.protocol import Method, Policy
from fedjax_unlearn.unlearning.removal import Removal
from fedjax_unlearn.unlearning.replay import Residual
from fedjax_unlearn.unlearning.request import Request
from fedjax_unlearn.unlearning.tracing import Blame, Ranking, trace
from fedjax_unlearn.unlearning.transforms import correction, gaussian_sigma, noise

__all__ = [
    "Blame",
    "Method",
    "Policy",
    "Ranking",
    "Removal",
    "Request",
    "Residual",
    "add_noise",
    "ascent",
    "auto",
    "correction",
    "coupled",
    "drop",
    "federaser",
    "fedosd",
    "fedquit",
    "fedrecover",
    "fedrecovery",
    "fedrecovery_residual",
    "finetune",
    "forget",
    "gaussian_sigma",
    "grad_diff",
    "negate",
    "neggrad_plus",
    "noise",
    "npo",
    "puf",
    "reset_rows",
    "residual",
    "retrain",
    "secant",
    "simnpo",
    "staggered",
    "trace",
]
