"""NeMo's objective, corpus and tokenizer."""

from typing import Any

from raymega.config.check import UNFILLED
from raymega.importers.settings import Settings, count, number, switch, unfilled, whole

_DATA = "model.data."
_TOKENIZER = "model.tokenizer."
_SPAN_LENGTHS = {"geometric": "geometric", "truncated_normal": "normal"}
_FORMATS = dict.fromkeys(("mmap", "infer"), "auto") | {"text_mmap": "text", "csv_mmap": "csv"}
# What NeMo downloads for a built-in tokenizer that is given no vocabulary.
_STOCK_TOKENIZERS = {
    "gpt2bpetokenizer": "openai-community/gpt2",
    "bertwordpiecelowercase": "google-bert/bert-large-uncased",
    "bertwordpiececase": "google-bert/bert-large-cased",
}


def map_family(settings: Settings) -> str:
    """Name the task. NeMo takes it from the script that is run, so here it follows from the keys."""
    if not any(settings.pending(_DATA + name) for name in ("data_prefix", "splits_string", "data_impl")):
        raise settings.error(f"{_DATA}data_prefix", "is missing; import a config that pre-trains GPT, BERT, T5 or UL2")
    if f"{_DATA}dataset_type" in settings or f"{_DATA}seq_length_dec" in settings or settings.pending("model.decoder."):
        settings.map_choice(f"{_DATA}dataset_type", "task.kind", {"t5": "t5", "ul2": "ul2"}, "t5")
    else:
        evidence = settings.first("model.bert_binary_head", f"{_DATA}masked_lm_prob")
        bert = evidence in settings or ("name" in settings and "bert" in str(settings.by_name["name"].value).lower())
        why = "the file describes a masked model" if bert else "the file has no keys for masking or a decoder"
        settings.conversion.assume("task.kind", "bert" if bert else "gpt", why)
    return str(settings.conversion.values["task.kind"])


def map_data(settings: Settings, family: str) -> None:
    _map_length(settings, family)
    _map_corpus(settings)
    _map_format(settings)
    _map_tokenizer(settings)
    if family == "gpt":
        _map_gpt(settings)
    elif family == "bert":
        _map_bert(settings)
    else:
        _map_denoising(settings)
    for name in ("reset_position_ids", "reset_attention_mask", "eod_mask_loss"):
        settings.skip(_DATA + name, "only GPT's data reads it")


def _map_length(settings: Settings, family: str) -> None:
    names = (f"{_DATA}seq_length", "model.encoder_seq_length", "model.seq_length")
    used = settings.first(*names)
    length = settings.require(used, "data.seq_len", count)
    for name in names:
        other = settings.get(name, count, length)
        if other != length:
            settings.conversion.findings.append(
                f"{name} is {other}, but the samples have {length} tokens, from {used}."
            )
        settings.skip(name, f"the length comes from {used}")
    decoder = settings.get(f"{_DATA}seq_length_dec", count, length)
    if decoder != length and family == "ul2":
        settings.conversion.findings.append(f"NeMo refuses UL2 with lengths that differ: {length} and {decoder}.")
    settings.skip(f"{_DATA}seq_length_dec", "targets are not padded, and may be as long as data.seq_len")


def _map_corpus(settings: Settings) -> None:
    prefix = f"{_DATA}data_prefix"
    train = settings.first(prefix, f"{prefix}.train")
    paths, weights = _blend(settings, train)
    settings.assign(train, {"data.paths": paths} | ({"data.weights": weights} if weights else {}))
    valid = f"{prefix}.validation"
    if valid in settings:
        paths, weights = _blend(settings, valid)
        settings.assign(valid, {"data.eval_paths": paths})
        settings.skip(f"{_DATA}splits_string", "the validation data has its own files")
        if weights and len(set(weights)) > 1:
            settings.conversion.findings.append(
                f"The weights in {valid} are not kept: raymega scores those files by size."
            )
    else:
        settings.map(f"{_DATA}splits_string", "data.split", _split)
    settings.skip(f"{prefix}.test", "training never scores it; give it to `raymega eval` as data.eval_paths")


def _split(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value).replace(" ", "")


def _blend(settings: Settings, name: str) -> tuple[list[str], list[float] | None]:
    """Read a path, a list of paths, or weights and paths in turn."""
    value = settings.by_name[name].value if name in settings else None
    if not value:
        return [UNFILLED], None
    items = value if isinstance(value, list) else [value]
    try:
        number(items[0])
    except ValueError:
        return [unfilled(item) for item in items], None
    try:
        pairs = [(number(weight), unfilled(path)) for weight, path in zip(items[::2], items[1::2], strict=True)]
    except ValueError:
        raise settings.error(name, "starts with a weight; give a number and then a path for each corpus") from None
    return [path for _, path in pairs], [weight for weight, _ in pairs]


def _map_format(settings: Settings) -> None:
    name = f"{_DATA}data_impl"
    options = f"{_DATA}data_impl_kwargs."
    if settings.get(name, str) == "mock" or settings.get(f"{_DATA}mock_dataset", switch, False):
        settings.conversion.findings.append(
            "The job trains on random tokens (mock data). Give raymega a corpus in data.paths."
        )
        settings.skip(name, "raymega has no mock data")
        return
    kind = settings.map_choice(name, "data.format", _FORMATS, "mmap")
    if kind in ("text_mmap", "csv_mmap"):
        settings.map(f"{options}header_lines", "data.header_lines", whole, 1 if kind == "csv_mmap" else None)
        settings.expect(f"{options}newline_int", whole, ord("\n"), "records end at a newline")
    if kind == "csv_mmap":
        settings.map(f"{options}data_col", "data.column", whole, 1)
        settings.map(f"{options}data_sep", "data.separator", str, ",")
        settings.conversion.assume("data.quoting", False, "NeMo splits a line at every separator")


def _map_tokenizer(settings: Settings) -> None:
    library = settings.get(f"{_TOKENIZER}library", str, "megatron")
    kind = f"{_TOKENIZER}type"
    stock = str(settings.by_name[kind].value).lower() if kind in settings else ""
    if library == "huggingface":
        settings.map_path(kind, "data.tokenizer", required=True)
    elif library == "sentencepiece":
        settings.map_path(f"{_TOKENIZER}model", "data.tokenizer", required=True)
    elif library != "megatron":
        settings.note(
            "unsupported", f"{_TOKENIZER}library", "raymega reads Hugging Face, SentencePiece and vocabularies"
        )
    elif settings.map_path(f"{_TOKENIZER}vocab_file", "data.tokenizer"):
        settings.map_path(f"{_TOKENIZER}merge_file", "data.merges")
        if stock.startswith("bertwordpiece"):
            settings.assign(kind, {"data.lowercase": "lower" in stock})
    else:
        settings.assign(kind, {"data.tokenizer": _STOCK_TOKENIZERS.get(stock, UNFILLED)})
    settings.map("model.override_vocab_size", "model.vocab_size", count)


def _map_gpt(settings: Settings) -> None:
    settings.map(f"{_DATA}reset_position_ids", "task.reset_positions", switch)
    settings.map(f"{_DATA}reset_attention_mask", "task.reset_attention", switch)
    settings.map(f"{_DATA}eod_mask_loss", "task.eod_mask_loss", switch)


def _map_bert(settings: Settings) -> None:
    settings.map("model.bert_binary_head", "task.sentence_task", lambda on: "order" if switch(on) else "none", "order")
    settings.map(f"{_DATA}masked_lm_prob", "task.mask_prob", number)
    settings.map(f"{_DATA}short_seq_prob", "task.short_seq_prob", number)


def _map_denoising(settings: Settings) -> None:
    settings.map(f"{_TOKENIZER}num_sentinel_tokens", "task.num_sentinels", count)
    settings.map(f"{_DATA}masked_lm_prob", "task.mask_prob", number)
    settings.map(f"{_DATA}short_seq_prob", "task.short_seq_prob", number)
    settings.map(f"{_DATA}max_ngram_size", "task.max_span", count, 10)
    # With no mean, NeMo draws lengths with p = 0.2.
    settings.map(
        f"{_DATA}mean_ngram_size", "task.mean_span", number, min(5.0, settings.conversion.values["task.max_span"])
    )
    settings.map(f"{_DATA}respect_document_boundaries", "task.cross_documents", lambda value: not switch(value))
    settings.expect(f"{_DATA}permutation", switch, False, "raymega does not permute spans")
    settings.expect(f"{_DATA}favor_long_ngrams", switch, False, "raymega does not favour long spans")
    name = f"{_DATA}favor_longer_ngrams"
    if settings.get(name, switch, False):
        settings.conversion.findings.append(f"{name} does nothing: NeMo's code looks for favor_long_ngrams.")
    settings.skip(name, "NeMo never reads it: its code looks for favor_long_ngrams")
    _map_whole_words(settings)
    if settings.conversion.values["task.kind"] == "ul2":
        _map_ul2(settings)
    else:
        settings.expect(f"{_DATA}geometric_dist", switch, True, "span lengths are geometric or normal")


def _map_whole_words(settings: Settings) -> None:
    """NeMo knows a word only by WordPiece's `##`, whereas raymega finds words in any vocabulary."""
    name = f"{_DATA}whole_word_masking"
    kind = f"{_TOKENIZER}type"
    tokenizer = str(settings.by_name[kind].value).lower() if kind in settings else ""
    wordpiece = settings.get(f"{_TOKENIZER}library", str) != "sentencepiece" and (
        "wordpiece" in tokenizer or ("bert" in tokenizer and "roberta" not in tokenizer)
    )
    asked = settings.get(name, switch, True)
    settings.assign(name, {"task.whole_word": asked and wordpiece})
    if asked and not wordpiece:
        settings.conversion.findings.append(
            f"{name} does nothing in NeMo unless the tokenizer is WordPiece, which this one does not appear to be. "
            "Spans are counted in tokens, as they were; task.whole_word=true counts words."
        )


def _map_ul2(settings: Settings) -> None:
    settings.map(f"{_DATA}extreme_masked_lm_prob", "task.extreme_mask_prob", number)
    for size in ("min", "mean", "max"):
        settings.map(f"{_DATA}extreme_{size}_ngram_size", f"task.extreme_{size}_span", count)
    settings.map(f"{_DATA}prefix_lm_pivot_mean", "task.prefix_mean", number)
    settings.map_choice(f"{_DATA}ngram_span_length_distribution", "task.span_lengths", _SPAN_LENGTHS, "geometric")
    extreme = f"{_DATA}extreme_ngram_span_length_distribution"
    if settings.map_choice(extreme, "task.extreme_span_lengths", _SPAN_LENGTHS, "truncated_normal") == "geometric":
        settings.conversion.findings.append(
            f"In NeMo {extreme} also shapes the length of S's prefix. Here that is normal."
        )
    settings.skip(f"{_DATA}geometric_dist", "UL2 reads ngram_span_length_distribution instead")
    settings.conversion.findings.append(
        "NeMo's UL2 draws R, S and X a third of the time each, which is not the paper's mix. task.mix changes that."
    )
