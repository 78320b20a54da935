"""Metropolis-Hastings over sentences, with an energy and a schedule of your own."""

from jaxcca.decode.chain import Annealed, Chain, Info, Trace, anneal, init, step
from jaxcca.decode.language import Language
from jaxcca.decode.proposal import backoff_proposal, keeping, published_proposal
from jaxcca.decode.sentence import Sentence

__all__ = [
    "Annealed",
    "Chain",
    "Info",
    "Language",
    "Sentence",
    "Trace",
    "anneal",
    "backoff_proposal",
    "init",
    "keeping",
    "published_proposal",
    "step",
]
