"""The extension that python/binding builds."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NoReturn

from torch import Tensor

_Tensors = list[Tensor]
_Given = list[tuple[str, list[str]]]
_Batch = tuple[_Tensors, _Tensors, _Tensors]
_Loss = Callable[[_Tensors, _Tensors], tuple[Tensor, Tensor | None, bool]]
_Flow = tuple[int, int | None]

# The user's own process.

class Task(Enum):
    train = ...
    evaluate = ...
    predict = ...
    plan = ...

class CallbackLevel(Enum):
    when_stopped = ...
    each_epoch = ...
    each_step = ...

class CallbackRequest:
    kind: str
    step: int
    steps_per_epoch: int
    last_step: int
    learning_rate: float
    scores: list[tuple[str, float]]
    has_weights: bool
    objects: bytes

class CallbackReply:
    stops: bool
    learning_rate: float | None
    weights_step: int
    file_bytes: int
    objects: bytes
    optimizer: str

class RunDetails:
    def __init__(
        self, code: dict[str, str], optional: dict[str, str], tuning: dict[str, str], /
    ) -> None: ...

class UserParts:
    has_model: bool
    has_data: bool
    is_out_temporary: bool
    model_name: str
    facts: dict[str, str]
    details: RunDetails
    forces_resume: bool
    stream: int

class Request:
    user: UserParts
    has_code: bool
    callback_level: CallbackLevel
    model: str
    out: str
    undecayed: list[str]
    def __init__(self, task: Task, options: _Given, /) -> None: ...
    def place_first(self, layer: str, device: str, /) -> None: ...
    def task_among_hosts(self) -> tuple[int, int]: ...
    def run(
        self,
        worker: list[str],
        handler: Callable[[CallbackRequest], CallbackReply] | None,
        staging: int,
        /,
    ) -> str | None: ...

def supervise(command: list[str], options: _Given, /) -> NoReturn: ...
def device_name(text: str, /) -> str: ...
def describe_changes(stored: RunDetails, now: RunDetails, /) -> str: ...
def digest(contiguous: object, /) -> str: ...
def is_built_in(class_name: str, /) -> bool: ...

# Models, data and optimizers, as a worker takes them.

class Role(Enum):
    trainable = ...
    statistic = ...
    frozen = ...

class Graph:
    outputs: list[int]
    parameter_count: int
    def add_input(self, samples: Tensor, /) -> int: ...
    def made_up(self, value: int, /) -> Tensor: ...
    def add_parameter(self, name: str, shape: list[int], role: Role, is_buffer: bool, /) -> int: ...
    def add_node(
        self,
        layers: list[str],
        recipe: str,
        bind: Callable[[_Tensors], None],
        run: Callable[[_Tensors, bool], _Tensors],
        inputs: list[int],
        parameters: list[int],
        example_inputs: _Tensors,
        example_outputs: _Tensors,
        normalizes: bool,
        is_stateful: bool,
        /,
    ) -> list[int]: ...

class Model:
    def __init__(
        self,
        name: str,
        graph: Graph,
        layers: list[str],
        outputs: list[tuple[str, bool]],
        placement: list[tuple[str, str]],
        trace: Callable[[], Graph] | None,
        initialize: Callable[[int, Tensor], None],
        adopt: Callable[[list[Tensor | None], list[Tensor | None]], None],
        other_tensors: Callable[[], dict[str, Tensor]],
        run_gradient_hooks: Callable[[], None] | None,
        settings: Callable[[], str],
        /,
    ) -> None: ...

class Optimizer:
    def __init__(
        self,
        state_copies: int,
        step: Callable[[float, list[int]], None],
        save: Callable[[int], bytes],
        load: Callable[[int, bytes], None],
        /,
    ) -> None: ...

class Source:
    @staticmethod
    def by_sample(size: int, fetch: Callable[[list[int], list[int]], _Batch], /) -> Source: ...
    @staticmethod
    def by_batch(count: int, batch: Callable[[int, int], _Batch], /) -> Source: ...

class CustomCode:
    def __init__(
        self,
        takes: Callable[[str], bool],
        add_layer: Callable[
            [Graph, str, str, str, str, bool, list[_Flow]],
            tuple[list[_Flow], list[tuple[int, str]], list[int]],
        ],
        criterion: Callable[[str], Callable[[Tensor, Tensor], Tensor]],
        /,
    ) -> None: ...

class ObjectState:
    def __init__(self, save: Callable[[], bytes], load: Callable[[bytes], None], /) -> None: ...

def keras_trial(
    path: str,
    loss: str | None,
    optimizer: str | None,
    undecayed: list[str],
    custom: CustomCode | None,
    batch: _Batch,
    /,
) -> tuple[float, dict[str, Tensor], dict[str, Tensor]]: ...
def are_probabilities(output: Tensor, /) -> bool: ...
def normalize_as_keras(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    momentum: float,
    epsilon: float,
    /,
) -> Tensor: ...

# A worker.

class Loop:
    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        learning_rate: float,
        batch_size: int,
        loss: _Loss | None,
        labels: _Tensors,
        before_saving: Callable[[], None],
        /,
    ) -> None: ...
    def step(self, loss: _Loss, x: _Tensors, y: _Tensors, /) -> Tensor: ...
    def save_if_due(self) -> None: ...
    def predict(self, inputs: _Tensors, /) -> _Tensors: ...
    def begin_epoch(self, epoch: int, steps_taken: int, steps: int, /) -> None: ...
    def end_epoch(self) -> None: ...
    def finish_if_exit_is_clean(self, with_checkpoint: bool, /) -> None: ...
    def finish(self) -> tuple[str, str]: ...

class ManualStep:
    def __init__(self, loop: Loop, tensors: _Tensors, /) -> None: ...
    def share_of(self, size: int, /) -> tuple[int, int]: ...
    def begin(self, size: int, begin: int, end: int, mark: float, /) -> int: ...
    def backward(
        self,
        loss: Tensor,
        count: Tensor | None,
        is_sum: bool,
        samples: int,
        scale: Tensor | None,
        retains: bool,
        /,
    ) -> float: ...
    def pause(self) -> None: ...
    def end(self) -> None: ...

def join() -> bool: ...
def fail(error: BaseException, traceback: str, /) -> NoReturn: ...
def device() -> str: ...
def seed() -> int: ...
def shuffles() -> bool: ...
def trains() -> bool: ...
def resumes() -> bool: ...
def was_given(option: str, /) -> bool: ...
def steps() -> int: ...
def rank() -> int: ...
def size() -> int: ...
def writes_files() -> bool: ...
def shared_file() -> int: ...
def desync_checks() -> int: ...
def is_between_steps() -> bool: ...
def note(message: str, /) -> None: ...
def tick() -> None: ...
def set_memory_hint(hint: str, /) -> None: ...
def gather(tensor: Tensor, /) -> _Tensors: ...
def stored_rest() -> bytes: ...
def fingerprint(batch: Tensor, /) -> float: ...
def run_job(
    model: Callable[[_Tensors], Model] | None,
    custom: CustomCode | None,
    data: Source | None,
    validation: Source | None,
    scores: Sequence[tuple[str, _Loss]],
    optimizer: Optimizer | None,
    learning_rate: float,
    objects: ObjectState | None,
    /,
) -> NoReturn: ...
