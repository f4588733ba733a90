"""From a robot's logs to a live multi-step forecast, and then to a controller.

`__init__.pyi` lists the public names. Each is imported on first use, so that a robot can forecast without
torch, a workstation can train without ROS, and the command line starts quickly.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
