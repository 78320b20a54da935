"""Metropolis-Hastings over sentences, with an energy and a schedule of your own.

`chain` is the sampler, and `proposal` has its moves. `language` is what a user builds. Behind it, `ngrams`, `phrases`,
`fluency` and `splices` count the training text in NumPy; `tables` turns the counts into arrays of fixed shape; and
`sentence` reads those in compiled code.
"""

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
