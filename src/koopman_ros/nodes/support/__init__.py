"""Code that the nodes share: base classes, QoS profiles, subscriptions, and the process runtime."""
