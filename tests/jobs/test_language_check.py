import pytest

import finetune
from finetune.data.labeled.records import Record
from finetune.jobs.language_check import MULTILINGUAL_MODEL, warn_about_fragmentation
from finetune.recipe import load_recipe
from finetune.transforms import Tokenizer
from tests.support.tables import write_csv

KOREAN_TEXT = "주문한 물건이 아직 도착하지 않았습니다"


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "text, is_fragmented",
    [
        (KOREAN_TEXT, True),
        ("Мой заказ ещё не пришёл", True),
        ("我的订单还没有到", True),
        ("My order has not arrived 🙂🙂🙂", False),
        ("Ma commande a été livrée très tard", False),
        ("", False),
    ],
)
def test_gpt2_fragments_non_latin_scripts(caplog, text, is_fragmented):
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    warn_about_fragmentation([Record({"text": text}, "a", "")], tokenizer, "gpt2")
    assert ("tokens per character" in caplog.text) == is_fragmented


def test_init_and_job_preparation_both_warn(tmp_path, model_directory, caplog):
    path = write_csv(
        tmp_path / "a.csv", [("text", "label"), *((f"{KOREAN_TEXT} {index}", index % 2) for index in range(20))]
    )
    recipe = finetune.init(path, tmp_path / "a.yaml", model=str(model_directory("gpt2")))
    assert caplog.text.count("tokens per character") == 1
    finetune.inspect(recipe)
    assert caplog.text.count("tokens per character") == 2


@pytest.mark.pretrained
@pytest.mark.parametrize("text, is_fragmented", [(KOREAN_TEXT, True), ("Ma commande a été livrée très tard", False)])
def test_init_proposes_multilingual_model_for_fragmented_text(tmp_path, model_directory, caplog, text, is_fragmented):
    path = write_csv(tmp_path / "a.csv", [("text", "label"), *((f"{text} {n}", n % 2) for n in range(20))])
    recipe_path = finetune.init(path, tmp_path / "a.yaml")
    recipe = load_recipe(recipe_path)
    assert recipe.model == (MULTILINGUAL_MODEL if is_fragmented else "openai-community/gpt2")
    assert (recipe.lora is not None) == is_fragmented
    assert not caplog.text
