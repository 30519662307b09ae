import pytest
from forked import train


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """The folder of 8 undisturbed steps on two ranks, with a save at every second step."""
    out = tmp_path_factory.mktemp("two_ranks")
    options = "--max_steps=8", "--save_interval=2", "--keep_saves=9", "--eval_interval=4"
    printed = train(out, *options, ranks=2, plot=True)
    (out / "printed.txt").write_text(printed)
    return out


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    out = tmp_path_factory.mktemp("one_rank")
    train(out, "--max_steps=8", "--save_interval=2", "--eval_interval=4", "--micro_batch_size=4")
    return out


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """The folder of a real, lossless BPE tokenizer of under 300 tokens, made here."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tokenizer")
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        ["the cat sat on the mat"] * 3, vocab_size=280, special_tokens=["<end>"], show_progress=False
    )
    bpe.save(str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<end>").save_pretrained(
        folder
    )
    return folder
