"""transformers' own switch, its Trainer, and torch's wrapper around its layers."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

transformers = pytest.importorskip("transformers")

import rematch  # noqa: E402
from harness import peak_bytes  # noqa: E402
from stacks.architectures import build, job, loss_of, text, turn_on, wrapped  # noqa: E402
from trials import AMPLE, NO_ROOM, shallow_backward, snapshot, train, trial, under_budgets  # noqa: E402


def test_attention_backend_chosen_around_the_forward_only():
    def pinned(model):
        with sdpa_kernel(SDPBackend.MATH):
            return loss_of(model)

    def run(checkpointed):
        model = build("mistral", attention_dropout=0.0)
        if checkpointed:
            turn_on(model)
        return train(model, pinned)

    finding = trial(run).assert_repaired("CheckpointError", "ambient-mode", "sdpa")
    assert finding.module.startswith("model.layers.")


@pytest.mark.parametrize(("name", "reentrant"), [("llama", False), ("bert", True), ("t5", False)])
def test_a_memory_budget_with_and_without_the_switch(name, reentrant):
    # The switch turns the KV cache off, which changes last bits. Added checkpoints must cope with it on.
    found = under_budgets(job(name, reentrant=reentrant, use_cache=False), (True, AMPLE))
    found += under_budgets(job(name), (False, AMPLE), (False, NO_ROOM))
    assert [faults for faults, _, _ in found] == [[], [], []]
    assert [kept >= 25 for _, kept, _ in found] == [True, True, False], found


def test_a_loss_in_pieces_makes_no_float32_copy_of_the_logits():
    def step(context):
        torch.manual_seed(0)
        model, tokens = build("llama", vocab_size=8192).bfloat16(), torch.randint(8192, (4, 32))
        with context:
            peak = peak_bytes(lambda: model(input_ids=tokens, labels=tokens).loss.backward())
        return peak, model.lm_head.weight.grad

    (stock, expected), (peak, found) = step(nullcontext()), step(rematch.enabled(memory=NO_ROOM))
    assert peak < 0.5 * stock and torch.equal(expected, found)


def test_reentrant_mode_loses_the_gradient_of_the_balance_loss():
    result = trial(job("mixtral", reentrant=True, output_router_logits=True, router_aux_loss_coef=0.1))
    result.assert_repaired("gate.weight", "reentrant", "reentrant")


def test_reentrant_mode_never_ends_where_a_layer_passes_its_position_bias_on():
    with shallow_backward():
        trial(job("wavlm", reentrant=True, layerdrop=0.0)).assert_repaired(
            "never ends", "reentrant", "reentrant"
        )


def test_kv_cache_is_filled_twice_and_the_printed_fix_cures_it():
    finding = trial(partial(wrapped, "gemma2")).assert_repaired("raises", "mutated-argument", "cache")
    assert "use_cache=False" in finding.fix
    trial(partial(wrapped, "gemma2", use_cache=False)).assert_healthy()


def test_collected_hidden_states_and_attentions_are_no_fault():
    def distilled(model):
        output = model(**text(), output_hidden_states=True, output_attentions=True)
        return output.loss + sum(part.square().mean() for part in output.hidden_states + output.attentions)

    def run(checkpointed):
        model = build("llama", attn_implementation="eager")
        if checkpointed:
            turn_on(model)
        return train(model, distilled)

    trial(run, check_rate=1).assert_healthy()


def fine_tune(folder, checkpointed, kind=transformers.Trainer):
    pytest.importorskip("accelerate")
    model, result = build("llama"), {}

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            result.update(snapshot(model, state.global_step))

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        activation_checkpointing=checkpointed,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    samples = [{"input_ids": row, "labels": row} for _ in range(4) for row in text()["input_ids"]]
    kind(model, arguments, train_dataset=samples, callbacks=[Record()]).train()
    return result


def test_trainer_with_accumulation_is_healthy(tmp_path):
    trial(partial(fine_tune, tmp_path), check_rate=1).assert_healthy()


def test_trainer_that_lowers_dropout_for_a_teacher_pass_before_backward(tmp_path):
    class SelfDistilling(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            student = model(**inputs)
            for layer in model.model.layers:
                layer.self_attn.attention_dropout /= 2
            with torch.no_grad():
                teacher = model(**inputs)
            return student.loss + (student.logits - teacher.logits).square().mean()

    result = trial(partial(fine_tune, tmp_path, kind=SelfDistilling))
    finding = result.assert_repaired("gradient", "module-state", "attention_dropout")
    places = [Path(place.file).read_text().splitlines()[place.line - 1] for place in finding.locations]
    assert any("attention_dropout /= 2" in place for place in places), str(finding)
