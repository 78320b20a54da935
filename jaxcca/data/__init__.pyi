from .datasets import digit_halves as digit_halves
from .datasets import load_multi30k as load_multi30k
from .datasets import simulated_study as simulated_study
from .files.frames import read_table as read_table
from .files.hdf5 import read_hdf5 as read_hdf5
from .files.lines import read_lines as read_lines
from .photographs import image_features as image_features
