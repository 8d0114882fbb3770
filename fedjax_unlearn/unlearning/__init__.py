"""Removal of clients from a trained model: `forget`, its methods, and the transforms in them."""

from fedjax_unlearn.unlearning.forget import Removal, forget
from fedjax_unlearn.unlearning.methods.ascent import ascent
from fedjax_unlearn.unlearning.methods.auto import auto
from fedjax_unlearn.unlearning.methods.controls import add_noise, drop, reset_rows
from fedjax_unlearn.unlearning.methods.coupled import coupled
from fedjax_unlearn.unlearning.methods.federaser import federaser
from fedjax_unlearn.unlearning.methods.fedosd import fedosd
from fedjax_unlearn.unlearning.methods.fedquit import fedquit
from fedjax_unlearn.unlearning.methods.fedrecover import fedrecover
from fedjax_unlearn.unlearning.methods.fedrecovery import fedrecovery, fedrecovery_residual
from fedjax_unlearn.unlearning.methods.finetune import finetune
from fedjax_unlearn.unlearning.methods.forget_losses import grad_diff, npo, simnpo
from fedjax_unlearn.unlearning.methods.negate import negate
from fedjax_unlearn.unlearning.methods.neggrad_plus import neggrad_plus
from fedjax_unlearn.unlearning.methods.puf import puf
from fedjax_unlearn.unlearning.methods.residual import residual
from fedjax_unlearn.unlearning.methods.retrain import retrain
from fedjax_unlearn.unlearning.protocol import Method, Policy, Request
from fedjax_unlearn.unlearning.residuals import Residual
from fedjax_unlearn.unlearning.transforms import correction, gaussian_sigma, noise

__all__ = [
    "Method",
    "Policy",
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
    "simnpo",
]
