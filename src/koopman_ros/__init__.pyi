"""The public names, for editors and type checkers, and for `lazy_loader` at run time."""

from .bags.writer import BagWriter as BagWriter
from .control.base import Controller as Controller
from .control.loading import load_controller as load_controller
from .data.dataset import Dataset as Dataset
from .data.dataset import Episode as Episode
from .data.loading.reading import read as read
from .data.loading.reading import read_like as read_like
from .data.memory_mapping import release_pages as release_pages
from .data.schema import ChannelSchema as ChannelSchema
from .errors import KoopmanError as KoopmanError
from .messages.encoder import MessageTemplate as MessageTemplate
from .models.adaptation import OnlineAdapter as OnlineAdapter
from .models.linearisation import Linearisation as Linearisation
from .models.model import Model as Model
from .models.model import load as load
from .models.spectrum import Spectrum as Spectrum
from .report.metrics import Evaluation as Evaluation
from .report.metrics import evaluate as evaluate
from .report.page import save_report as save_report
from .synthesis.design import train_controller as train_controller
from .training.engine.progress import Progress as Progress
from .training.engine.sharding import read_share as read_share
from .training.fine_tuning import fine_tune as fine_tune
from .training.order_comparison import compare_orders as compare_orders
from .training.train import train as train

__version__: str
