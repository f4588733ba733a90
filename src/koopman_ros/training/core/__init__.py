"""What every model kind trains on: settings, the data split, windows, normalization and validation."""
