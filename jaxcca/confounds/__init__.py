"""The terms of Z, levels that a fit has not seen, and the check that Z has gone."""
