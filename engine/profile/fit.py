"""A model's profile, with remedies if it does not fit, or with a sweep of batch sizes."""

from dataclasses import replace

from engine.errors import InvalidInput
from engine.profile.describe import describe
from engine.profile.records import Profile
from engine.profile.what_if import find_remedies, search_batches
from engine.runtime.compiled import CompiledModel
from engine.signature import Shapes


def profile_model(model: CompiledModel, shapes: Shapes) -> Profile:
    executable = model.executable(shapes)
    profile = describe(
        executable.compiled, model.device.target, model.options, complete=executable.segment.is_last
    )
    return profile if profile.fits else replace(profile, remedies=find_remedies(model, shapes))


def sweep_batches(model: CompiledModel, shapes: Shapes) -> Profile:
    """The profile, with a sweep. An input whose only dynamic axis is the first needs no shape."""
    signature = model.model.signature
    shapes = signature.complete(shapes, {}, implies_batch=True)
    profile = profile_model(model, shapes)
    if signature.batch_size(shapes) is None:
        raise InvalidInput(
            "there is no batch size to sweep, as no input has a dynamic first axis; "
            "export the model with one"
        )
    return replace(profile, sweep=search_batches(model, shapes))
