"""From a view's rows to a deep model's outputs: Flax networks, and the encoders that are built round them."""

from jaxcca.encoders.encoder import MLP, EmbeddingBag, Encoder, LinearPlus
from jaxcca.encoders.lstm import LSTM
from jaxcca.encoders.sparse_rows import SparseRows

__all__ = ["LSTM", "MLP", "EmbeddingBag", "Encoder", "LinearPlus", "SparseRows"]
