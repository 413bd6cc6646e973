"""The closed word classes of several languages, and the selection of a text's language by them."""

from dataclasses import dataclass
from typing import Final

from headwise.data.normalization import normalize_words
from headwise.measure.name_matching import STOP_WORDS


@dataclass(frozen=True, eq=False)
class Language:
    """Word sets in the form that `normalize_words` returns. `stemmer` names a Snowball algorithm."""

    stemmer: str
    number_code: str | None
    """The language's code in text2num, if its number words need conversion beyond `normalize_words`."""
    function_words: frozenset[str]
    negations: frozenset[str]
    yes_words: frozenset[str]
    no_words: frozenset[str]
    and_words: frozenset[str]
    or_words: frozenset[str]


def parse_words(text: str) -> frozenset[str]:
    """Return the set of the normalized words of `text`."""
    return frozenset(normalize_words(text).split())


def _build_language(stemmer: str, number_code: str | None, function_words: str, word_classes: str) -> Language:
    """`word_classes` has the negations and the words for yes, no, and, or, separated by "|"."""
    word_sets = map(parse_words, word_classes.split("|"))
    return Language(stemmer, number_code, parse_words(f"{function_words} {word_classes}"), *word_sets)


ENGLISH: Final = _build_language(
    "english",
    None,
    " ".join(STOP_WORDS)
    + " according actually against answer approximately around being called come comes currently due each either every"
    " find found get gets give gives given go goes going having however into just keep known located made make makes"
    " many means much must need needs needed only onto other own please put said says shall since some still such sure"
    " take takes than then through try until up use used uses using very via well whats while whom whose within",
    "not never cannot no none neither nor nothing nobody | yes yeah yep absolutely | no nope | and | or",
)
_LANGUAGES: Final = (
    ENGLISH,
    _build_language(
        "spanish",
        "es",
        "a al como con cual cuando cuanto cuantos de del donde el ella en es esta estan fue ha hay la las le lo los mi "
        "para por porque puede puedo que quien se son su sus tiene tu un una",
        "no nunca ningun ninguna tampoco | si | no | y | o",
    ),
    _build_language(
        "french",
        "fr",
        "a au aux avec c ce combien comment d dans de des du elle en est etait ete il ils je l la le les n ne par peut "
        "pour pourquoi qu quand que quel quelle qui s sa se son sont sur un une vous",
        "pas jamais aucun aucune | oui | non | et | ou",
    ),
    _build_language(
        "german",
        "de",
        "ab am an auf aus bei das dem den der des die ein eine einem einen einer er es fur gibt hat ich im in ist kann "
        "mit nach sie sind um von wann war warum was welche welchem welcher wer wie wird wo wurde zu zum zur",
        "nicht nie kein keine keinen | ja | nein | und | oder",
    ),
    _build_language(
        "portuguese",
        "pt",
        "a ao as com como da das de do dos ela ele em esta foi na no o onde os para pode por qual quando quanto que "
        "quem sao se seu sua tem um uma voce",
        "nao nunca nenhum | sim | nao | e | ou",
    ),
    _build_language(
        "italian",
        "it",
        "a al alla che chi come con da dal del della di dove gli ha i il in l la le lo nel nella per perche puo qual "
        "quale quando quanto si sono stato su un una",
        "non mai nessun | si | no | e | o",
    ),
    _build_language(
        "dutch",
        "nl",
        "aan bij dat de die een er heeft het hoe hoeveel ik in is je kan met naar om op te u uit van voor waar wanneer "
        "was wat welke werd wie wordt zijn",
        "niet nooit geen | ja | nee | en | of",
    ),
    _build_language(
        "russian",
        None,
        "был была было в вы где для до за из к как какая какой когда кто можно на о он она они от по почему с сколько "
        "у что это я",
        "не нет нельзя никогда | да | нет | и | или",
    ),
    # Chinese and Japanese. Each character is a word, which no stemmer changes.
    _build_language(
        "english",
        None,
        "的 是 在 了 有 为 于 它 他 她 我 你 您 这 那 哪 什 么 吗 呢 个 可 以 多 少 谁 は が を に で の す た か",
        "不 没 无 未 | 是 对 | 不 否 | 和 与 及 と | 或",
    ),
)


def detect_language(text: str) -> Language:
    """Return the language with the most function words in `text`. English wins a tie."""
    words = normalize_words(text).split()
    return max(_LANGUAGES, key=lambda language: sum(word in language.function_words for word in words))
