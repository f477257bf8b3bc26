"""Names the files of a model folder, and tells their kinds apart by name."""

import re

from hubquant.text import matches, printable

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
CARD = "README.md"
OLD_CARD = "README.old{}.md"
REPLACED = "replaced"  # The subfolder for files that were in the way of a new conversion.
PLOT = "layers.svg"
SIZES_PLOT = "sizes.svg"  # It depends on the model's siblings, so no manifest lists it.
MANIFEST = "hubquant.json"
# The importance matrix beside GGUF files. llama.cpp takes no name with "imatrix" for a model. The model's name stays
# out of it, because that may hold a word such as BF16, by which the Hub and Ollama would take the file for a preset.
IMATRIX_FILE = "imatrix.gguf"
MODELFILE = "Modelfile"  # For `ollama create`.
OLLAMA_TEMPLATE, OLLAMA_PARAMS = "template", "params"  # The Hub serves these to `ollama run hf.co/...`.
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_CONFIGS = ("tokenizer_config.json", "processor_config.json", "chat_template.json")  # These may hold one too.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SETTINGS_FILES = ("quantize_config.json", "quantization_config.json")  # GPTQModel's and AutoRound's.
EMBEDDING_STEPS = "modules.json"  # Lists the steps by which sentence-transformers makes one vector of a text.

# Side files get published, and a training folder also holds data and secrets. So these patterns match whole names.
_VOCABULARY = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tekken\.json|vocab\.(json|txt)|merges\.txt|added_tokens\.json"
    r"|\w*gram_token_map\.json"  # The classes of tokens that a model's n-gram tables are hashed by.
    r"|(tiktoken|spiece|spm|sentencepiece(\.bpe)?|[\w.-]*tokenizer[\w-]*|\w+_token_\d+k)\.model(\.v\d\w*)?"
    r"|[\w.-]+\.tiktoken"
)
_SETTINGS = re.compile(
    r"((audio_)?tokenizer|generation|(audio_|image_|video_)?(pre)?processor)_config\.json"
    r"|special_tokens_map\.json|chat_template\.json"
)
_LOADED_TEMPLATE = re.compile(r"chat_template\.jinja|additional_chat_templates/[^/]+\.jinja")
# Users pass these templates to a server with a flag. Some releases have theirs only in the subfolder, for mlx-vlm.
_OTHER_TEMPLATE = re.compile(r"(tokenizer-compat/)?[\w.-]*chat_template[\w.-]*\.jinja")
_EMBEDDING_FILES = re.compile(
    r"modules\.json|config_sentence_transformers\.json|sentence_([a-z-]*berta?|xlnet)_config\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
# A document has no extension, or ends in a text type, a version, or a name as in LICENSE.APACHE and COPYING.LESSER.
_DOCUMENT = re.compile(
    r"[^.]+|.+\.(txt|md|rst|pdf|html?|docx|rtf|\d[^.]*)|(licen[sc]e|notice|copying)\.[\w-]+", re.IGNORECASE
)
_DOCUMENT_TYPE = re.compile(r"\.(txt|md|rst|pdf|html?|docx|rtf)$")
_NAMES_TERMS = re.compile(r"licen[sc]e|notice|copying|us(ag)?e policy|terms of use|许可协议")
_LEGAL_WORDS = (
    *("license", "licenses", "licence", "licences", "unlicense", "notice", "notices", "copying", "use", "usage"),
    *("policy", "terms", "of", "and", "agreement", "legal", "acceptable", "prohibited", "community", "research"),
    *("model", "weights", "code", "third", "party", "open", "source", "software", "modified", "lesser", "non"),
    *("commercial", "apache", "mit", "bsd", "gpl", "lgpl", "rail", "cc", "by", "nc", "sa", "en", "zh", "cn", "v"),
    *("模型", "社区", "许可协议"),
)
# Families of models and their makers. A licence is often named for the model that the source was trained from.
MODEL_NAMES = (
    *("llama", "meta", "qwen", "tongyi", "qianwen", "alibaba", "gemma", "google", "mistral", "mixtral", "deepseek"),
    *("falcon", "tii", "phi", "microsoft", "nvidia", "nemotron", "kimi", "moonshot", "glm", "chatglm", "zhipu"),
    *("minimax", "granite", "ibm", "olmo", "lfm", "liquid", "baichuan", "skywork", "yi", "internlm", "hunyuan"),
    *("tencent", "exaone", "cohere", "minicpm", "ernie", "baidu", "stability", "openai", "dbrx", "jamba"),
)
_LICENCE_WORD = re.compile("|".join(sorted((*_LEGAL_WORDS, *MODEL_NAMES, "ai"), key=len, reverse=True)))
_LICENCE_KEY = re.compile(r"\b(keys?|lic|serials?|secrets?|tokens?|csv|jsonl?|dat|bak|py|zip)\b", re.IGNORECASE)


def _is_tokenizer_or_settings(path: str) -> bool:
    kinds = _VOCABULARY, _SETTINGS, _LOADED_TEMPLATE, _OTHER_TEMPLATE
    return any(kind.fullmatch(path.lower()) for kind in kinds)


def is_side_file(path: str) -> bool:
    """Whether a source's file is one that is copied along with the weights."""
    return printable(path) == path and (_is_tokenizer_or_settings(path) or is_legal_file(path))


def is_vocabulary(path: str) -> bool:
    """Whether the file lists a tokenizer's tokens, among which any text may occur."""
    return bool(_VOCABULARY.fullmatch(path.lower()))


def is_loaded_as_text(path: str) -> bool:
    """Whether loaders decode the file as UTF-8."""
    return is_read_by_runtimes(path) and path.endswith((".json", ".jinja", ".txt"))


def is_embedding_file(path: str) -> bool:
    """Whether an embedding model needs this file to pool or project its hidden states."""
    return bool(_EMBEDDING_FILES.fullmatch(path))


def is_document(path: str) -> bool:
    """Whether the name is that of a text for people, and not of data, code or the key to a licensed program."""
    name = path.rpartition("/")[2]
    return bool(_DOCUMENT.fullmatch(name)) and not _LICENCE_KEY.search(name.replace("_", " "))


def has_legal_word(path: str) -> bool:
    """Whether the file is a document whose name suggests a licence, a notice or a use policy."""
    return is_document(path) and bool(_NAMES_TERMS.search(_words(path)))


def is_legal_file(path: str) -> bool:
    """Whether the file is a licence, a notice or a use policy.

    A legal word in the name is not enough, as eviction_notices.txt shows. Each other word must be a legal one too, or
    name a family of models or its maker.
    """
    if "/" in path:
        return is_document(path) and path.lower().startswith("licenses/")
    return has_legal_word(path) and not _LICENCE_WORD.sub("", _words(path)).strip()


def _words(path: str) -> str:
    """Return the words of a document's name, in lower case and without its extension."""
    return " ".join(re.findall(r"[^\W\d_]+", _DOCUMENT_TYPE.sub("", path.lower())))


def is_shard(path: str) -> bool:
    """Whether mlx-lm would load this file. It ignores the index, so a stale shard corrupts the model."""
    return "/" not in path and matches(path.lower(), "model*.safetensors")


def is_gguf(path: str) -> bool:
    """Whether the file is a GGUF model, or a part of one."""
    return path.endswith(".gguf") and path.rpartition("/")[2] != IMATRIX_FILE


def is_set_aside(path: str) -> bool:
    """Whether the file lies in a subfolder for the files that a conversion has replaced."""
    return bool(re.match(rf"{REPLACED}(\.old)?\d*/", path))


def is_weight_file(path: str) -> bool:
    return is_shard(path) or is_gguf(path)


def is_read_by_runtimes(path: str) -> bool:
    """Whether a side file is one that a model needs in order to run, and not a licence or the like."""
    return _is_tokenizer_or_settings(path) or is_embedding_file(path) or path.endswith(".py")


def is_model_file(path: str) -> bool:
    """Whether a loader would read this file, so that it cannot stay beside another model."""
    is_loaded = any(kind.fullmatch(path.lower()) for kind in (_VOCABULARY, _SETTINGS, _LOADED_TEMPLATE))
    return is_loaded or is_shard(path) or path in (CONFIG, INDEX, MANIFEST, EMBEDDING_STEPS, *SETTINGS_FILES)
