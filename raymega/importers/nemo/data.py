"""NeMo's objective, corpus and tokenizer."""

from typing import Any

from raymega.config.check import UNFILLED
from raymega.importers.sheet import Sheet, count, number, switch, unfilled, whole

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


def map_family(sheet: Sheet) -> str:
    """Name the task. NeMo takes it from the script that is run, so here it follows from the keys."""
    if not any(sheet.pending(_DATA + name) for name in ("data_prefix", "splits_string", "data_impl")):
        raise sheet.error(f"{_DATA}data_prefix", "is missing; import a config that pre-trains GPT, BERT, T5 or UL2")
    if f"{_DATA}dataset_type" in sheet or f"{_DATA}seq_length_dec" in sheet or sheet.pending("model.decoder."):
        sheet.choose(f"{_DATA}dataset_type", "task.kind", {"t5": "t5", "ul2": "ul2"}, "t5")
    else:
        evidence = sheet.first("model.bert_binary_head", f"{_DATA}masked_lm_prob")
        bert = evidence in sheet or ("name" in sheet and "bert" in str(sheet.cells["name"].value).lower())
        why = "the file describes a masked model" if bert else "the file has no keys for masking or a decoder"
        sheet.draft.assume("task.kind", "bert" if bert else "gpt", why)
    return str(sheet.draft.values["task.kind"])


def map_data(sheet: Sheet, family: str) -> None:
    _map_length(sheet, family)
    _map_corpus(sheet)
    _map_format(sheet)
    _map_tokenizer(sheet)
    {"gpt": _map_gpt, "bert": _map_bert}.get(family, _map_denoising)(sheet)
    for name in ("reset_position_ids", "reset_attention_mask", "eod_mask_loss"):
        sheet.skip(_DATA + name, "only GPT's data reads it")


def _map_length(sheet: Sheet, family: str) -> None:
    names = (f"{_DATA}seq_length", "model.encoder_seq_length", "model.seq_length")
    length = sheet.need(used := sheet.first(*names), "data.seq_len", count)
    for name in names:
        if (other := sheet.get(name, count, length)) != length:
            sheet.draft.findings.append(f"{name} is {other}, but the samples have {length} tokens, from {used}.")
        sheet.skip(name, f"the length comes from {used}")
    decoder = sheet.get(f"{_DATA}seq_length_dec", count, length)
    if decoder != length and family == "ul2":
        sheet.draft.findings.append(f"NeMo refuses UL2 with lengths that differ: {length} and {decoder}.")
    sheet.skip(f"{_DATA}seq_length_dec", "targets are not padded, and may be as long as data.seq_len")


def _map_corpus(sheet: Sheet) -> None:
    prefix = f"{_DATA}data_prefix"
    train = sheet.first(prefix, f"{prefix}.train")
    paths, weights = _blend(sheet, train)
    sheet.give(train, {"data.paths": paths} | ({"data.weights": weights} if weights else {}))
    if (valid := f"{prefix}.validation") in sheet:
        paths, weights = _blend(sheet, valid)
        sheet.give(valid, {"data.eval_paths": paths})
        sheet.skip(f"{_DATA}splits_string", "the validation data has its own files")
        if weights and len(set(weights)) > 1:
            sheet.draft.findings.append(f"The weights in {valid} are not kept: raymega scores those files by size.")
    else:
        sheet.take(f"{_DATA}splits_string", "data.split", _split)
    sheet.skip(f"{prefix}.test", "training never scores it; give it to `raymega eval` as data.eval_paths")


def _split(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value).replace(" ", "")


def _blend(sheet: Sheet, name: str) -> tuple[list[str], list[float] | None]:
    """Read a path, a list of paths, or weights and paths in turn."""
    value = sheet.cells[name].value if name in sheet else None
    items = (value if isinstance(value, list) else [value] if value else []) or [UNFILLED]
    try:
        number(items[0])
    except ValueError:
        return [unfilled(item) for item in items], None
    try:
        pairs = [(number(weight), unfilled(path)) for weight, path in zip(items[::2], items[1::2], strict=True)]
    except ValueError:
        raise sheet.error(name, "starts with a weight; give a number and then a path for each corpus") from None
    return [path for _, path in pairs], [weight for weight, _ in pairs]


def _map_format(sheet: Sheet) -> None:
    name, options = f"{_DATA}data_impl", f"{_DATA}data_impl_kwargs."
    if sheet.get(name, str) == "mock" or sheet.get(f"{_DATA}mock_dataset", switch, False):
        sheet.draft.findings.append("The job trains on random tokens (mock data). Give raymega a corpus in data.paths.")
        sheet.skip(name, "raymega has no mock data")
        return
    kind = sheet.choose(name, "data.format", _FORMATS, "mmap")
    if kind in ("text_mmap", "csv_mmap"):
        sheet.take(f"{options}header_lines", "data.header_lines", whole, 1 if kind == "csv_mmap" else None)
        sheet.only(f"{options}newline_int", whole, ord("\n"), "records end at a newline")
    if kind == "csv_mmap":
        sheet.take(f"{options}data_col", "data.column", whole, 1)
        sheet.take(f"{options}data_sep", "data.separator", str, ",")
        sheet.draft.assume("data.quoting", False, "NeMo splits a line at every separator")


def _map_tokenizer(sheet: Sheet) -> None:
    library, kind = sheet.get(f"{_TOKENIZER}library", str, "megatron"), f"{_TOKENIZER}type"
    stock = str(sheet.cells[kind].value).lower() if kind in sheet else ""
    if library == "huggingface":
        sheet.path(kind, "data.tokenizer", required=True)
    elif library == "sentencepiece":
        sheet.path(f"{_TOKENIZER}model", "data.tokenizer", required=True)
    elif library != "megatron":
        sheet.note("unsupported", f"{_TOKENIZER}library", "raymega reads Hugging Face, SentencePiece and vocabularies")
    elif sheet.path(f"{_TOKENIZER}vocab_file", "data.tokenizer"):
        sheet.path(f"{_TOKENIZER}merge_file", "data.merges")
        if stock.startswith("bertwordpiece"):
            sheet.give(kind, {"data.lowercase": "lower" in stock})
    else:
        sheet.give(kind, {"data.tokenizer": _STOCK_TOKENIZERS.get(stock, UNFILLED)})
    sheet.take("model.override_vocab_size", "model.vocab_size", count)


def _map_gpt(sheet: Sheet) -> None:
    sheet.take(f"{_DATA}reset_position_ids", "task.reset_positions", switch)
    sheet.take(f"{_DATA}reset_attention_mask", "task.reset_attention", switch)
    sheet.take(f"{_DATA}eod_mask_loss", "task.eod_mask_loss", switch)


def _map_bert(sheet: Sheet) -> None:
    sheet.take("model.bert_binary_head", "task.sentence_task", lambda on: "order" if switch(on) else "none", "order")
    sheet.take(f"{_DATA}masked_lm_prob", "task.mask_prob", number)
    sheet.take(f"{_DATA}short_seq_prob", "task.short_seq_prob", number)


def _map_denoising(sheet: Sheet) -> None:
    sheet.take(f"{_TOKENIZER}num_sentinel_tokens", "task.num_sentinels", count)
    sheet.take(f"{_DATA}masked_lm_prob", "task.mask_prob", number)
    sheet.take(f"{_DATA}short_seq_prob", "task.short_seq_prob", number)
    sheet.take(f"{_DATA}max_ngram_size", "task.max_span", count, 10)
    # With no mean, NeMo draws lengths with p = 0.2.
    sheet.take(f"{_DATA}mean_ngram_size", "task.mean_span", number, min(5.0, sheet.draft.values["task.max_span"]))
    sheet.take(f"{_DATA}respect_document_boundaries", "task.cross_documents", lambda value: not switch(value))
    sheet.only(f"{_DATA}permutation", switch, False, "raymega does not permute spans")
    sheet.only(f"{_DATA}favor_long_ngrams", switch, False, "raymega does not favour long spans")
    if sheet.get(name := f"{_DATA}favor_longer_ngrams", switch, False):
        sheet.draft.findings.append(f"{name} does nothing: NeMo's code looks for favor_long_ngrams.")
    sheet.skip(name, "NeMo never reads it: its code looks for favor_long_ngrams")
    _map_whole_words(sheet)
    if sheet.draft.values["task.kind"] == "ul2":
        _map_ul2(sheet)
    else:
        sheet.only(f"{_DATA}geometric_dist", switch, True, "span lengths are geometric or normal")


def _map_whole_words(sheet: Sheet) -> None:
    """NeMo knows a word only by WordPiece's `##`, whereas raymega finds words in any vocabulary."""
    name, kind = f"{_DATA}whole_word_masking", f"{_TOKENIZER}type"
    tokenizer = str(sheet.cells[kind].value).lower() if kind in sheet else ""
    wordpiece = sheet.get(f"{_TOKENIZER}library", str) != "sentencepiece" and (
        "wordpiece" in tokenizer or ("bert" in tokenizer and "roberta" not in tokenizer)
    )
    asked = sheet.get(name, switch, True)
    sheet.give(name, {"task.whole_word": asked and wordpiece})
    if asked and not wordpiece:
        sheet.draft.findings.append(
            f"{name} does nothing in NeMo unless the tokenizer is WordPiece, which this one does not appear to be. "
            "Spans are counted in tokens, as they were; task.whole_word=true counts words."
        )


def _map_ul2(sheet: Sheet) -> None:
    sheet.take(f"{_DATA}extreme_masked_lm_prob", "task.extreme_mask_prob", number)
    for size in ("min", "mean", "max"):
        sheet.take(f"{_DATA}extreme_{size}_ngram_size", f"task.extreme_{size}_span", count)
    sheet.take(f"{_DATA}prefix_lm_pivot_mean", "task.prefix_mean", number)
    sheet.choose(f"{_DATA}ngram_span_length_distribution", "task.span_lengths", _SPAN_LENGTHS, "geometric")
    extreme = f"{_DATA}extreme_ngram_span_length_distribution"
    if sheet.choose(extreme, "task.extreme_span_lengths", _SPAN_LENGTHS, "truncated_normal") == "geometric":
        sheet.draft.findings.append(f"In NeMo {extreme} also shapes the length of S's prefix. Here that is normal.")
    sheet.skip(f"{_DATA}geometric_dist", "UL2 reads ngram_span_length_distribution instead")
    sheet.draft.findings.append(
        "NeMo's UL2 draws R, S and X a third of the time each, which is not the paper's mix. task.mix changes that."
    )
