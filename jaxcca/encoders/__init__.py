"""From a view's rows to a deep model's outputs: Flax networks, and the encoders that are built round them."""

from jaxcca._formulas.sparse_rows import SparseRows
from jaxcca.encoders._encoder import EmbeddingBag, Encoder, LinearPlus
from jaxcca.encoders._lstm import LSTM
from jaxcca.encoders._modules import MLP

__all__ = ["LSTM", "MLP", "EmbeddingBag", "Encoder", "LinearPlus", "SparseRows"]
