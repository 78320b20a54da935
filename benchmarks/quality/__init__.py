"""How good the results are. These take hours in all."""
