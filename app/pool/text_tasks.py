"""A worker's side of a model that takes text."""

import logging

from app.pool.settings import ModelSpec
from engine.batching.execution import Execution
from engine.batching.runner import Outcome, Runner
from engine.errors import InvalidModel, Refusal
from engine.runtime.compiled import CompiledModel
from engine.text.description import TextDescription
from engine.text.encoder import Encoder
from engine.text.folder import Folder
from engine.text.model import Decoder, read_text_model

log = logging.getLogger("ipuserve.pool")


class TextSide:
    """Whatever is wrong with its files, the model still serves tensors."""

    def __init__(self, spec: ModelSpec, compiled: CompiledModel) -> None:
        self.runner = Runner(compiled.unenforced(), insists=spec.scheduling.insists)
        self.model: Encoder | Decoder | None = None
        self.description = TextDescription(reason="it has no folder")
        if spec.folder is None:
            return
        try:
            folder = Folder(spec.folder, spec.path)
            self.model = read_text_model(folder, compiled.model.signature, spec.text)
            self.description = self.model.description
        except Refusal as refusal:
            self.description = TextDescription(reason=str(refusal))
        except Exception:
            log.exception("internal error")
            self.description = TextDescription(reason="the server's log says why")

    @property
    def encoder(self) -> Encoder:
        if not isinstance(self.model, Encoder):
            raise InvalidModel("the model's text files have changed; load it again")
        return self.model

    def answers(self, outcomes: list[Outcome], tokens: list[range]) -> list[Outcome]:
        """The outcomes of texts, with only their answers for outputs."""
        answered: list[Outcome] = []
        for outcome in outcomes:
            count = len(outcome.outputs) if isinstance(outcome, Execution) else 1
            answered += self._answered(outcome, tokens[:count])
            tokens = tokens[count:]
        return answered

    def _answered(self, run: Outcome, tokens: list[range]) -> list[Outcome]:
        if not isinstance(run, Execution):
            return [run]
        try:
            answers = map(self.encoder.answer, run.outputs, tokens)
            return [run._replace(outputs=[{"answer": answer} for answer in answers])]
        except Refusal as refusal:
            if len(tokens) == 1:
                return [refusal]
        return self.answers([run._replace(outputs=[one]) for one in run.outputs], tokens)
