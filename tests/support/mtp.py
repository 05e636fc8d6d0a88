"""An MTP layer for a tiny Qwen checkpoint, and its guesses by transformers' own layers."""

import shutil
from copy import deepcopy

import torch

from tests.support import oracle
from tests.support.tiny_models import edit_weights


class Mtp(torch.nn.Module):
    """Its attributes have the names of the checkpoint's `mtp.*` tensors."""

    def __init__(self, folder):
        super().__init__()
        self._peer = [oracle.load(folder, "float32")]  # in a list, so that it is not saved
        body = self._peer[0].model
        size = body.config.hidden_size
        self.pre_fc_norm_embedding = deepcopy(body.norm)
        self.pre_fc_norm_hidden = deepcopy(body.norm)
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.layers = torch.nn.ModuleList([deepcopy(body.layers[1])])
        self.norm = deepcopy(body.norm)
        torch.manual_seed(1)
        for parameter in self.parameters():
            parameter.data.normal_(0, 0.2)

    def save_beside(self, folder, target):
        shutil.copytree(folder, target)
        edit_weights(target, lambda weights: weights.update(self.state_dict(prefix="mtp.")))
        return str(target)

    @torch.inference_mode()
    def propose(self, token_ids, count):
        [peer] = self._peer
        token_ids = list(token_ids)
        hidden = peer.model(torch.tensor([token_ids[:-1]])).last_hidden_state
        for _ in range(count):
            last = self(hidden, peer.model.embed_tokens(torch.tensor([token_ids[1:]])))[:, -1:]
            token_ids.append(int(peer.lm_head(last).argmax()))
            hidden = torch.cat([hidden, last], dim=1)
        return token_ids[-count:]

    def forward(self, hidden, following):
        both = [self.pre_fc_norm_embedding(following), self.pre_fc_norm_hidden(hidden)]
        x = self.fc(torch.cat(both, dim=-1))
        length = x.shape[1]
        body = self._peer[0].model
        positions = torch.arange(length)[None]
        if hasattr(body.rotary_emb, "mrope_section"):
            positions = positions.expand(3, 1, -1)
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        rotary = body.rotary_emb(x, positions)
        return self.norm(self.layers[0](x, position_embeddings=rotary, attention_mask=mask))
