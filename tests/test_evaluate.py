import pytest
import tiny
import torch

import quantkit


def test_scores_match_whole_model_forwards_on_ragged_rows(llama, out, tmp_path, monkeypatch):
    monkeypatch.setattr("quantkit.model.activations.LOGITS", {"cpu": 1, "cuda": 1})  # several chunks for each row
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [49, 40, 2, 64])
    quantkit.quantize(llama, out, method="rtn")
    loss, kl, agreed = [], [], []
    for ids in map(torch.tensor, tiny.read_lists(rows)):
        ours, theirs = (tiny.their_logits(path, ids[None])[0].log_softmax(-1) for path in (out, llama))
        loss.append(-ours[:-1].gather(1, ids[1:, None]))
        kl.append((theirs.exp() * (theirs - ours)).sum(-1))
        agreed.append(ours.argmax(-1) == theirs.argmax(-1))
    for max_memory in (None, 1e-6):
        result = quantkit.evaluate(out, llama, dataset=rows, max_memory=max_memory)
        assert result["tokens"] == 155
        assert result["perplexity"] == pytest.approx(float(torch.cat(loss).mean().exp()), rel=1e-4)
        assert result["kl"] == pytest.approx(float(torch.cat(kl).mean()), rel=1e-4)
        assert result["kl_p99"] == pytest.approx(float(torch.cat(kl).quantile(0.99, interpolation="higher")), rel=1e-3)
        assert result["top1_agreement"] == pytest.approx(float(torch.cat(agreed).float().mean()))


def test_the_standard_error_is_over_rows(llama, rows, out):
    quantkit.quantize(llama, out, method="rtn")
    means = torch.tensor([tiny.their_kl(out, llama, row[None]) for row in tiny.read_rows(rows)[:4]])
    result = quantkit.evaluate(out, llama, dataset=rows, samples=4)
    assert result["kl_stderr"] == pytest.approx(float(means.std() / 2), rel=1e-2)


def test_a_model_against_itself_on_the_built_in_text(llama):
    result = quantkit.evaluate(llama, llama, samples=2)
    assert (result["kl"], result["top1_agreement"], result["tokens"], result["bos"]) == (0, 1, 512, "one per row")
    assert quantkit.evaluate(llama, samples=1)["kl"] is None


@pytest.mark.parametrize("lost", ["weight_packed", "weight_scale", "weight_shape", "weight_zero_point"])
def test_a_missing_tensor_is_an_error_not_random_weights(llama, rows, out, lost):
    quantkit.quantize(llama, out, method="rtn", symmetric=False)
    tiny.edit_tensors(out, lambda tensors: tensors.pop(f"model.layers.2.mlp.up_proj.{lost}"))
    with pytest.raises(quantkit.QuantkitError, match="lacks model.layers.2.mlp.up_proj"):
        quantkit.evaluate(out, llama, dataset=rows)


def test_what_cannot_be_compared_or_read(llama, own_llama, rows, tmp_path):
    with pytest.raises(quantkit.QuantkitError, match="cannot be compared"):
        quantkit.evaluate(llama, tiny.save(tmp_path / "larger", "llama", vocab_size=600), dataset=rows)
    tiny.edit_config(own_llama, quantization_config={"quant_method": "aqlm"})
    with pytest.raises(quantkit.QuantkitError, match="cannot read .* the method aqlm"):
        quantkit.evaluate(own_llama, dataset=rows)
