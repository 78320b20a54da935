"""The other systems in Table 2 of Papasarantopoulos, Jiang and Cohen (2018).

Each takes the training and validation corpora, the scenes to caption, and a seed.
"""
