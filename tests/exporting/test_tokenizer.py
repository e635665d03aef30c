import pytest
import transformers

from finetune.exporting.tokenizer import build_classifier_tokenizer
from finetune.transforms import Entailment
from tests.support import tiny


@pytest.mark.pretrained
@pytest.mark.parametrize("model_id", tiny.REAL_MODELS)
def test_exported_tokenizer_matches_transform(tmp_path, model_id):
    transform = Entailment.from_pretrained(model_id)
    build_classifier_tokenizer(transform).save_pretrained(tmp_path)
    transformers.AutoConfig.from_pretrained(model_id).save_pretrained(tmp_path)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for pair in [("It rains.", "It is wet."), ("“Don’t”   go,\ncafé 🙂 3.5", "<|endoftext|> <unk> <extract>")]:
        assert [hf_tokenizer(*pair).input_ids] == transform(*pair).sequences
