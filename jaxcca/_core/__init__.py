"""What every other part relies on: errors, types, the interface of a model, arrays and devices."""
