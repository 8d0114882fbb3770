"""Evidence of forgetting, from models' outputs alone: measures, attacks, verdicts and reports."""

from fedjax_unlearn.audit.result import Audit

__all__ = ["Audit"]
