"""Reads and writes the folder in which PEFT keeps an adapter, and plans the adapter of a run's model."""

from collections.abc import Collection, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import AutoModelForCausalLM

from shardline.compat import private_api
from shardline.config.models import ModelSpec
from shardline.config.saved_folders import require_adapter
from shardline.errors import UserError
from shardline.model.lora.peft_config import MERGE_REMEDY, PeftConfig, dump_config
from shardline.model.lora.plan import PEFT_KEY_PREFIX, UP_SUFFIX, AdapterPlan, replace_prefix
from shardline.model.lora.targets import Target, adaptable_weights, layer_name, select_targets
from shardline.weights.building import ModelParts
from shardline.weights.loading import model_folder

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
SCORE_WEIGHT = "score.weight"  # A reward model's head, which is saved whole beside the factors.

# A checkpoint with a vision tower can be loaded by two classes, which keep the backbone under these names.
MULTIMODAL_BACKBONE = "model.language_model"
TEXT_ONLY_BACKBONE = "model"
TEXT_ONLY_FOLDER = "text_only"


def adapter_plan(spec: ModelSpec, parts: ModelParts) -> AdapterPlan:
    """Plans the adapter that `spec` asks for. `parts` is the whole model, before it is parallelized."""
    lora = spec.adapter
    assert lora
    section = "critic.lora" if spec.role == "critic" else "actor.lora"
    if not lora.path:
        targets = select_targets(lora, parts, section, spec.path)
        alpha = lora.alpha or 2 * lora.rank
        return AdapterPlan(lora.rank, alpha, targets, has_text_only_class=_has_text_only_class(parts))

    plan = SavedAdapter(lora.path, parts).plan
    for setting, requested, saved in (("rank", lora.rank, plan.rank), ("alpha", lora.alpha, plan.alpha)):
        if requested and requested != saved:
            raise UserError(
                f"{section}.{setting} is {requested:g}, but the adapter {lora.path} has {saved:g}. "
                f"Remove {section}.{setting}."
            )
    return plan


def checkpoint_adapter_plan(config: PeftConfig, parts: ModelParts, saved: Collection[str]) -> AdapterPlan:
    """Plans the adapter in one of our checkpoints, given the names of the tensors that were saved."""
    targets = {name: target for name, target in adaptable_weights(parts).items() if name + UP_SUFFIX in saved}
    return _make_plan(config, parts, targets, {name: layer_name(name) for name in targets})


def adapter_files(plan: AdapterPlan, factors: Mapping[str, Tensor], base_model: str) -> dict[str, bytes]:
    """Returns the files of a folder that PEFT loads, by name. The factors must be whole.

    PEFT does not translate names between the two classes of a model with towers. The text-only class
    therefore gets its own copy of the adapter, in a subfolder.
    """
    files = _serialize(plan, factors, base_model)
    if plan.has_text_only_class and SCORE_WEIGHT not in factors:
        text_plan = plan.with_prefix_replaced(MULTIMODAL_BACKBONE, TEXT_ONLY_BACKBONE)
        text_factors = replace_prefix(factors, MULTIMODAL_BACKBONE, TEXT_ONLY_BACKBONE)
        for name, content in _serialize(text_plan, text_factors, base_model).items():
            files[f"{TEXT_ONLY_FOLDER}/{name}"] = content
    return files


def _serialize(plan: AdapterPlan, factors: Mapping[str, Tensor], base_model: str) -> dict[str, bytes]:
    tensors = plan.to_peft(factors)
    has_score_head = SCORE_WEIGHT in factors
    if has_score_head:
        tensors[PEFT_KEY_PREFIX + SCORE_WEIGHT] = factors[SCORE_WEIGHT]
    return {
        CONFIG_FILE: dump_config(plan, base_model, has_score_head),
        WEIGHTS_FILE: save(tensors, {"format": "pt"}),
    }


def adapter_folder(path: str) -> Path:
    """Returns the local folder of an adapter, and downloads it first if `path` is a name on the hub."""
    require_adapter(path)
    try:
        return model_folder(path, [CONFIG_FILE, WEIGHTS_FILE])
    except (OSError, ValueError) as error:
        raise UserError(f"There is no adapter {path}, as a folder or a hub name: {error}") from None


class SavedAdapter:
    """An adapter that PEFT or a run has saved, matched to a model.

    The constructor reads no tensors. It raises a UserError unless every tensor in the file has a place in the
    model, so that nothing is silently left out.
    """

    def __init__(self, path: str, parts: ModelParts) -> None:
        self.path = path
        folder = adapter_folder(path)
        try:
            self.config = PeftConfig.parse((folder / CONFIG_FILE).read_bytes(), path)
        except OSError as error:
            raise UserError(f"Cannot read {CONFIG_FILE} of the LoRA adapter {path}: {error}") from None
        try:
            self._file = safe_open(folder / WEIGHTS_FILE, "pt")
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {WEIGHTS_FILE} of the adapter {path}: {error}") from None

        self._keys = set(self._file.keys())
        self._model_backbone = parts.backbone_name
        adaptable = adaptable_weights(parts)
        self._saved_backbone = self._find_saved_backbone(adaptable)

        targets = {name: target for name, target in adaptable.items() if self._adapts(name, target)}
        config_names = {name: self._config_name(name) for name in targets}
        self.plan = _make_plan(self.config, parts, targets, config_names)
        self._check_tensors(type(parts.model).__name__)
        self._check_layers_are_selected()

    def read_factors(self) -> dict[str, Tensor]:
        """Returns all factors, whole and under our names."""
        tensors = {key: self._file.get_tensor(self._saved_key(key)) for key in self.plan.peft_shapes()}
        return self.plan.from_peft(tensors)

    def _find_saved_backbone(self, weight_names: Collection[str]) -> str:
        """Returns the backbone's name in the model on which the adapter was made."""
        for backbone in (self._model_backbone, MULTIMODAL_BACKBONE, TEXT_ONLY_BACKBONE):
            for name in weight_names:
                if self._has_factors(backbone + name.removeprefix(self._model_backbone)):
                    return backbone
        return self._model_backbone

    def _saved_name(self, name: str) -> str:
        """Translates the name of one of our model's weights to the adapter's spelling."""
        return self._saved_backbone + name.removeprefix(self._model_backbone)

    def _saved_key(self, key: str) -> str:
        return PEFT_KEY_PREFIX + self._saved_name(key.removeprefix(PEFT_KEY_PREFIX))

    def _has_factors(self, saved_name: str) -> bool:
        """Returns whether the file has factors for the module that owns this weight."""
        module = saved_name.rpartition(".")[0]
        return f"{PEFT_KEY_PREFIX}{module}.lora_A.weight" in self._keys

    def _adapts(self, name: str, target: Target) -> bool:
        saved_name = self._saved_name(name)
        if not self._has_factors(saved_name):
            return False
        if target.num_experts:
            # The keys name only the module, so the config must say which of its weights are meant.
            return self.config.targets_parameter(saved_name) or not self.config.has_target_parameters
        # PEFT takes a targeted parameter for [out_features, in_features], which a Conv1D's weight is not.
        return not (target.transposed and self.config.targets_parameter(saved_name))

    def _config_name(self, name: str) -> str:
        """Returns the name that PEFT compares with `rank_pattern` and `alpha_pattern`."""
        saved_name = self._saved_name(name)
        return saved_name if self.config.targets_parameter(saved_name) else layer_name(saved_name)

    def _check_tensors(self, model_class: str) -> None:
        expected = {self._saved_key(key): shape for key, shape in self.plan.peft_shapes().items()}
        misfits = sorted(self._keys ^ expected.keys())
        for key in misfits:
            field = self.config.field_that_saved(key)
            if field:
                raise UserError(
                    f"The adapter {self.path} sets {field} and so holds {key}, but only plain LoRA can be "
                    f"trained. {MERGE_REMEDY}"
                )
        if misfits or not expected:
            raise UserError(
                f"The adapter {self.path} does not fit the linear layers and experts of this model, a "
                f"{model_class}. The first mismatch is {misfits[0] if misfits else 'that it is empty'}. "
                "It was made for another model, or it also changes an embedding, a head, a router or a "
                f"vision tower. In that case: {MERGE_REMEDY}"
            )
        for key, expected_shape in expected.items():
            shape = self._file.get_slice(key).get_shape()
            if shape != expected_shape:
                raise UserError(
                    f"The adapter {self.path} does not fit this model: {key} has the shape {shape}, not "
                    f"{expected_shape}. Was it made for another model?"
                )

    def _check_layers_are_selected(self) -> None:
        """PEFT ignores the factors of a layer that the config does not select, so we must not apply them."""
        for name, target in self.plan.targets.items():
            saved_name = self._saved_name(name)
            if target.num_experts or self.config.targets_parameter(saved_name):
                continue
            field = self.config.field_that_skips(layer_name(saved_name))
            if field:
                raise UserError(
                    f"The adapter {self.path} has factors for {layer_name(saved_name)}, but its {field} "
                    "leaves that layer out. Load the adapter with peft and save it again."
                )


def _make_plan(
    config: PeftConfig, parts: ModelParts, targets: dict[str, Target], config_names: Mapping[str, str]
) -> AdapterPlan:
    """`config_names` gives, for each target, the name by which `config` knows it."""
    rank_overrides = {}
    alpha_overrides = {}
    for name, config_name in config_names.items():
        if config.rank(config_name) != config.rank():
            rank_overrides[name] = config.rank(config_name)
        if config.alpha(config_name) != config.alpha():
            alpha_overrides[name] = config.alpha(config_name)
    return AdapterPlan(
        config.rank(), config.alpha(), targets, rank_overrides, alpha_overrides, _has_text_only_class(parts)
    )


def _has_text_only_class(parts: ModelParts) -> bool:
    """Returns whether `AutoModelForCausalLM` loads this model as another class, without its towers."""
    if parts.backbone_name != MULTIMODAL_BACKBONE:
        return False
    causal_class = private_api.model_class(AutoModelForCausalLM, parts.model.config)
    return causal_class is not None and not isinstance(parts.model, causal_class)
