"""The design of neural controllers: policy optimisation through a learned emulator of the plant."""
