"""Decides when the norms of a watched model are measured, and logs them at the end of the step.

Gradients are measured at the first call that clips them, or else when their optimizer steps. They are only
logged if the optimizer does step, which leaves out a GradScaler's overflows. Without a scaler, norms that are
NaN or infinite are always logged.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from distlog.meters.model_norms import MAX_MISSED_STEPS, ModelNorms, OptimizerNorms
from distlog.meters.model_parts import Stage
from distlog.meters.norms import NormCall
from distlog.profiling.model_hooks import Hook, ModelHooks
from distlog.profiling.step_hooks import StepHooks, find_optimizers
from distlog.utils import torch_autograd, torch_internals, torch_parallel
from distlog.utils.patching import Patches, hide_frame
from distlog.utils.validation import whole_number
from distlog.worker.recorder import Recorder


def check_interval(gradients: object, model: object, optimizer: object) -> int:
    """Return the `gradients` argument of `Run.watch` as a number of steps, or 0 if it asks for nothing."""
    every = 0 if gradients is None else whole_number("gradients", gradients, least=0)
    is_trained = isinstance(model, Module) and every and any(one.requires_grad for one in model.parameters())
    if is_trained and optimizer is None:
        raise ValueError(
            "gradients are measured when the optimizer steps, so pass the optimizer to watch too"
        )
    return every


class _StepHook(Hook):
    """Runs `action(arguments, options)` before a step. The action may change those of a torch optimizer."""

    @torch_internals.always_eager
    def __call__(self, _optimizer: object = None, arguments: Any = (), options: Any = None) -> Any:
        if is_compiling():
            return None
        arguments = list(arguments)
        super().__call__(arguments, options or {})
        return tuple(arguments), options


class GradientWatcher:
    """Logs the norms of all the models for which `Run.watch` was given `gradients`."""

    def __init__(self, hooks: ModelHooks, recorder: Callable[[], Recorder | None]) -> None:
        self._model_hooks = hooks
        self._recorder = recorder
        self._models: list[ModelNorms] = []
        self._names = weakref.WeakKeyDictionary[Module, str]()
        self._name_counts = Counter[str]()
        self._step_hooks = dict[OptimizerNorms, StepHooks]()
        self._patches = Patches()
        self._patched: set[tuple[object, str]] = set()
        self._has_scaler = False

    def watch(self, module: Module, optimizer: object, every: int, step: int) -> None:
        if (model := next((one for one in self._models if one.module() is module), None)) is None:
            self._models.append(model := ModelNorms(module))
        # A wrapper such as Accelerate's is also called while gradients accumulate, or are still scaled.
        inner = find_optimizers(optimizer)[-1] if optimizer is not None else None
        trained = (other for other in self._models if other.name is not None)
        is_shared = any(one.optimizer() is inner for other in trained for one in other.optimizers)
        watched = model.add_optimizer(inner, every, step, is_shared=is_shared)
        if inner is not None and any(one.requires_grad for one in module.parameters()):
            self._name(model, may_be_first=True)
        if watched not in self._step_hooks and inner is not None:
            before = _StepHook(functools.partial(self._before_step, model, watched), on_error=self._turn_off)
            self._step_hooks[watched] = hooks = StepHooks(before, Hook())
            hooks.add(inner)
        for owner, name in torch_internals.GROUP_GRADIENTS, *torch_parallel.fsdp1_clipping():
            self._patch(owner, name, before=self._before_clipping)
        self._patch(torch.amp.GradScaler, "unscale_", before=self._before_unscaling)
        self._patch(*torch_autograd.SCALER_CHECK, before=self._on_scaler)
        self._patch(torch.autograd, "backward", before=self._before_backward, after=self._after_backward)

    def end_step(self) -> None:
        self._guarded(self._measure_frozen)()
        self._guarded(self._log)()

    def close(self) -> None:
        """Log the norms of an unfinished step, and remove the hooks."""
        self._guarded(self._log)()
        for model in self._models:
            self._warn_if_overdue(model, 1)
        self._patches.close()
        self._models.clear()
        while self._step_hooks:
            self._step_hooks.popitem()[1].remove_all()

    def _name(self, model: ModelNorms, *, may_be_first: bool) -> None:
        """The first trained model's keys have no prefix, and those of the others have their class name."""
        if (module := model.module()) is None:
            return
        if (is_first := may_be_first and not self._name_counts[""]) or module not in self._names:
            name = "" if is_first else model.class_name
            self._name_counts[name] += 1
            self._names[module] = name if (count := self._name_counts[name]) == 1 else f"{name}_{count}"
        model.name = self._names[module]

    def _measure_frozen(self) -> None:
        for model, one in self._due():
            if one.is_frozen and self._measure(model, one):
                one.record_step()

    def _log(self) -> None:
        if (recorder := self._recorder()) is None:
            return
        measurements = []
        for model in self._models:
            if names := model.unreduced_names():
                self._warn_once(
                    f"the gradient of {names[0]!r} is a partial DTensor, whose norm needs a collective, so "
                    "the norms that include it are left out: redistribute it before the optimizer's step"
                )
            if model.layout.lacks_parameters:
                self._warn_once(
                    f"the gradient norm of {model.class_name} leaves out the optimizer's parameters in other "
                    "FullyShardedDataParallel wrappers: watch an nn.ModuleDict of all the wrappers"
                )
            for measurement in model.end_step(recorder.step):
                if measurement.is_applied:
                    measurements.append(measurement)
                elif not self._has_scaler:
                    recorder.add(NormCall.of([measurement]))
            self._warn_if_overdue(model, MAX_MISSED_STEPS)
        if measurements:
            recorder.add(NormCall.of(measurements))
        self._models = [model for model in self._models if model.optimizers]
        for discarded in [one for one in self._step_hooks if one.optimizer() is None]:
            self._step_hooks.pop(discarded).remove_all()

    def _due(self) -> Iterator[tuple[ModelNorms, OptimizerNorms]]:
        if (recorder := self._recorder()) and not recorder.in_join:
            step = recorder.step
            yield from (
                (model, one) for model in self._models for one in model.optimizers if model.is_due(one, step)
            )

    def _before_step(
        self, model: ModelNorms, watched: OptimizerNorms, arguments: list[Any], options: dict[str, Any]
    ) -> None:
        def measure() -> None:
            if (model, watched) in self._due() and (watched.norms or self._measure(model, watched)):
                watched.record_step()

        if (model, watched) not in self._due():
            return
        # With a closure, as under Lightning, the gradients are only computed inside the step.
        if callable(options.get("closure")):
            options["closure"] = _followed_by(options["closure"], self._guarded(measure))
        elif len(arguments) > 1 and callable(arguments[1]):
            arguments[1] = _followed_by(arguments[1], self._guarded(measure))
        else:
            measure()

    def _before_clipping(self, tensors: Any, *_: object) -> None:
        """`tensors` is an FSDP1 wrapper, or lists of the tensors that torch clips or takes the norm of."""
        if not (due := list(self._due())):
            return
        lists = [[one.grad for one in tensors.parameters()]] if isinstance(tensors, Module) else tensors
        ids = {id(tensor) for tensor in lists[0] if tensor is not None}
        for model, watched in due:
            is_measured = watched.norms and watched.backward_passes == self._model_hooks.backward_passes
            if not is_measured and any(
                id(one.grad) in ids for one in watched.parameters() or model.parameters()
            ):
                self._measure(model, watched)

    def _before_backward(self, *_: object) -> None:
        for model, watched in self._measured():
            watched.versions = model.gradient_versions(watched)

    def _after_backward(self, *_: object) -> None:
        """Discard the norms of gradients that have changed, which the model's hooks need not have seen."""
        for model, watched in self._measured():
            if watched.versions != model.gradient_versions(watched):
                watched.discard()

    def _measured(self) -> list[tuple[ModelNorms, OptimizerNorms]]:
        """Return the optimizers that wait for their step. A nested backward pass has none."""
        waiting = [(model, one) for model in self._models for one in model.optimizers if one.norms]
        if waiting and torch_internals.current_backward_pass() is None:
            return [(model, one) for model, one in waiting if not one.has_stepped]
        return []

    def _on_scaler(self, *_: object) -> None:
        self._has_scaler = True

    def _before_unscaling(self, scaler: object, optimizer: object = None) -> None:
        for _, watched in self._due():
            if watched.norms and watched.optimizer() in find_optimizers(optimizer):
                watched.norms.divide_by(torch_internals.loss_scale(scaler))

    def _after_redistributing(
        self, result: torch.Tensor, local: torch.Tensor, _: object, spec: object
    ) -> None:
        for norms in (one.norms for model in self._models for one in model.optimizers):
            if norms and id(local) in norms.unreduced and (shards := torch_parallel.shard_count(spec)):
                norms.add_reduced(local, result, shards)

    def _measure(self, model: ModelNorms, watched: OptimizerNorms) -> bool:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        if (module := model.module()) is None:
            return False
        model.measure(watched, self._stages(module))
        if model.name is None:  # it was frozen when it was watched
            is_trained = not watched.is_frozen and bool(watched.norms and watched.norms.trained)
            self._name(model, may_be_first=is_trained or model.layout.is_pipeline)
        watched.backward_passes = self._model_hooks.backward_passes
        if watched.norms and watched.norms.unreduced:
            self._patch(*torch_parallel.implicit_redistribution(), after=self._after_redistributing)
        return watched.norms is not None

    def _stages(self, module: Module) -> list[Stage]:
        if (recorder := self._recorder()) is None:
            return []
        if stages := [Stage(*torch_parallel.describe_stage(stage)) for stage in recorder.pipeline_stages]:
            return sorted(stages, key=lambda stage: int(stage.label))
        # In a hand-written pipeline, a stage has the ranks that the model's wrappers and meshes span.
        if (label := recorder.reporter.info.stage) is not None:
            count = recorder.world.size // torch_parallel.ranks_spanned(module)
            return [Stage(module, label, count, is_scheduled=False)] if count > 1 else []
        return []

    def _patch(
        self,
        owner: object,
        name: str,
        *,
        before: Callable[..., None] | None = None,
        after: Callable[..., None] | None = None,
    ) -> None:
        """Call `before` with the positional arguments of `owner.name`, and `after` with its result too."""
        if (owner, name) in self._patched:
            return
        self._patched.add((owner, name))
        original = getattr(owner, name)
        hooks = self._guarded(before), self._guarded(after)

        @functools.wraps(original)
        @torch_internals.eager_wrapper
        def wrapped(*arguments: Any, **options: Any) -> Any:
            hooks[0](*arguments)
            try:
                result = original(*arguments, **options)
            except BaseException as error:
                hide_frame(error)
                raise
            hooks[1](result, *arguments)
            return result

        self._patches.add(owner, name, wrapped)

    def _warn_if_overdue(self, model: ModelNorms, steps: int) -> None:
        if any(one.is_overdue(steps) for one in model.optimizers):
            self._warn_once(
                f"the gradients of {model.class_name} have not been logged, because its "
                "optimizer has not stepped with gradients, outside torch.compile and CUDA graphs"
            )
        elif (model.missed_totals or 0) > steps:
            self._warn_once(
                f"the total gradient norm of {model.class_name} has not been logged, because its optimizers "
                "have not stepped in the same step: watch each optimizer with only its own part of the model"
            )

    def _guarded(self, action: Callable[..., None] | None) -> Hook:
        return Hook(action, on_error=self._turn_off)

    def _turn_off(self, error: Exception) -> None:
        self._models = []
        self._warn_once(f"gradients are no longer logged, but training continues: {error!r}")

    def _warn_once(self, text: str) -> None:
        if recorder := self._recorder():
            recorder.reporter.add_warning(text, "gradients")


def _followed_by(closure: Callable[..., Any], action: Callable[[], None]) -> Callable[..., Any]:
    def wrapped(*arguments: Any, **options: Any) -> Any:
        loss = closure(*arguments, **options)
        action()
        return loss

    return wrapped
