"""Edits of shipped.py, as old and new texts in turn. The expectations follow the wording of the clauses."""

BUILT = "        self.head = nn.Linear(dim, num_classes)\n"
CUT = "        x = self.cut(images).flatten(2).mT\n"
ADD_TABLE = "x = x + self.table\n"
JOIN = "x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)"
RUN = "x = layer(x)"
MIX = "mixed = self.mix(q, k, v)"
MLP_SUM = "x + skip_some(self.gain * self.mlp(self.second(x)), self.rate, self.training)"
KEPT = "kept = torch.rand(len(branch), 1, 1) >= rate"
NUMPY_KEPT = "kept = torch.from_numpy(np.random.rand(len(branch), 1, 1)) >= rate"
STEM = (
    "nn.Conv2d(3, dim, patch_size, patch_size)",
    "nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, dim, patch_size, patch_size))",
)
SOFTMAX = "self.thin_weights(logits.softmax(-1))"
ANY_SIZE = "images.shape[-2:] != self.size", "False"


def building(*lines):
    return BUILT, BUILT + "".join(f"        {line}\n" for line in lines)


def first(*lines):
    return CUT, "".join(f"        {line}\n" for line in lines) + CUT


def in_the_layer(line):
    return "        self.gain = ", f"        {line}\n        self.gain = "


def in_the_mixer(line):
    return "        self.out = ", f"        {line}\n        self.out = "


def method(name, line):
    return "    def forward(self, images):", f"    def {name}(self):\n        {line}\n\n    def forward(self, images):"


def taking(parameter):
    return '        pool="token",\n', f'        pool="token",\n        {parameter},\n'


def resampling(how):
    table = "self.table.T.unflatten(1, self.grid)[None]"
    return (
        *ANY_SIZE,
        *building("self.grid, self.patch = (rows, columns), patch_size"),
        *first("rows, columns = (side // self.patch for side in images.shape[-2:])"),
        ADD_TABLE,
        f'x = x + F.interpolate({table}, {how}, mode="bilinear").flatten(2).mT\n',
    )


def relative_bias(index):
    return (
        "self.mixer = Mixer(dim, heads, **mixing)",
        "self.mixer = Mixer(dim, heads, **mixing)\n        self.mixer.bias = nn.Parameter(torch.zeros(heads, 2500))",
        "** -0.5\n",
        "** -0.5 + F.pad(self.bias[:, self.index], (1, 0, 1, 0))\n",
        *building(
            "down, across = (p[:, None] - p for p in divmod(np.arange(rows * columns), columns))",
            f"for layer in self.layers: layer.mixer.index = torch.tensor({index})",
        ),
    )


def dropping_patches(*lines):
    choose = "keep = torch.rand(x.shape[:2]).argsort(1)[:, : int(x.shape[1] * (1 - self.rate)), None]"
    return (
        *taking("patch_dropout=0.0"),
        *building("self.rate = patch_dropout"),
        f"        {ADD_TABLE}        {JOIN}\n",
        "".join(f"        {line}\n" for line in lines).replace(
            "DROP", f"if self.training and self.rate: {choose}; x = x.gather(1, keep.expand(-1, -1, x.shape[2]))"
        ),
    )


def rotating(angles, keep):
    """Turn q and k by one axis of angles; `keep` is how the model holds what it makes them from."""
    return (
        MIX,
        f"angles = F.pad({angles}, (0, 0, 1, 0))\n"
        "        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)\n"
        "        q, k = (torch.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))\n"
        f"        {MIX}",
        "        self.out = ",
        f"        pitch = 0.77 ** torch.arange(1.0, dim // heads // 2 + 1)\n        {keep}\n        self.out = ",
    )


FROZEN_STEM = building("self.cut.requires_grad_(False)", "self.token.requires_grad_(False)")
CACHED_TOKEN = "x = torch.cat([self.cached.expand(len(x), -1, -1), x], dim=1)"
CHUNKS = "torch.cat([self.mix(*some) for some in zip(*(one.split(256, 2) for one in (q, k, v)))], 2)"
ONLINE = (
    MIX,
    "mixed = self.mix(q, k, v) if x.shape[1] <= 128 else self.in_tiles(q, k, v)",
    "    def mix(",
    """    def in_tiles(self, q, k, v):
        top, total, mixed = torch.full_like(q[..., :1], -1e30), 0, 0
        for keys, values in zip(k.split(128, 2), v.split(128, 2)):
            logits = q @ keys.mT * q.shape[-1] ** -0.5
            before, top = top, torch.maximum(top, logits.amax(-1, keepdim=True))
            weights, fade = (logits - top).exp(), (before - top).exp()
            total, mixed = total * fade + weights.sum(-1, keepdim=True), mixed * fade + weights @ values
        return mixed / total

    def mix(""",
)

# name -> (the clause that fails or warns, a text on its line or on its origin's, the edit)
SHIPPED_FAULTS = {
    # options
    "ratio_not_passed_on": ("structure.options", "self.layers.append", ("heads, mlp_ratio, act", "heads, 4.0, act")),
    "ratio_truncated": ("structure.options", "self.mlp =", ("int(dim * mlp_ratio)", "dim * int(mlp_ratio)")),
    "ratio_divides": ("structure.options", "self.mlp =", ("int(dim * mlp_ratio)", "int(dim / mlp_ratio)")),
    "ratio_divides_rounding_up": ("structure.options", "self.mlp =", ("int(dim * mlp_ratio)", "max(int(dim // mlp_ratio), 1)")),
    "bias_not_passed_on": ("structure.options", "self.layers.append", ("qkv_bias=qkv_bias, ", "")),
    "bias_in_the_first_block_alone": ("structure.options", "self.qkv", ("=qkv_bias, a", "=qkv_bias and not number, a")),
    "flag_crashes": ("structure.options", "zeros_", building("nn.init.zeros_(self.layers[0].mixer.qkv.bias)")),
    "eps_misses_a_norm": ("structure.options", "self.second =", ("eps), nn.LayerNorm(dim, eps)", "eps), nn.LayerNorm(dim)")),
    "activation_fixed": ("structure.options", "nn.GELU()", ("act_layer(),", "nn.GELU(),")),
    "start_fixed": ("structure.options", "self.gain", ("(dim,), start)", "(dim,), 0.1)")),
    "rate_not_passed_on": ("structure.options", "self.layers.append", ("attn_dropout=attn_dropout, ", "")),
    "rate_result_lost": ("structure.options", "logits", (f"return {SOFTMAX} @ v", "self.thin_weights(logits)\n        return logits.softmax(-1) @ v")),
    "rates_swapped": ("structure.options", "self.thin", ("nn.Dropout(attn_dropout), nn.Dropout(dropout)", "nn.Dropout(dropout), nn.Dropout(attn_dropout)")),
    "rate_in_one_block": ("structure.options", "self.thin(", ("dropout=dropout)", "dropout=dropout * (number == 0))")),
    "drop_path_by_element": ("structure.options", "branch * kept", ("rand(len(branch), 1, 1)", "rand(branch.shape)")),
    "flag_wired_to_another": ("structure.options", "self.mlp", (*taking("mlp_bias=True"), "for number in", "Layer.biases = mlp_bias, qkv_bias\n        for number in", "hidden), act_layer(), nn.Linear(hidden, dim)", "hidden, self.biases[0]), act_layer(), nn.Linear(hidden, dim, self.biases[1])")),
    # shapes at other sizes
    "classes_ignored": ("shape.output", "nn.Linear(dim, 10)", ("dim, num_classes)", "dim, 10)")),
    "defaults_crash": ("shape.output", "unflatten", ("heads=4,", "heads=5,")),
    "defaults_refused": ("shape.output", "assert", building("assert depth % 6, 'no'")),
    "last_chunk_lost": ("shape.output", "torch.cat([layer", (RUN, "x = torch.cat([layer(x[n * 64 : n * 64 + 64]) for n in range(len(x) // 64 or 1)])")),
    "chunks_reordered": ("permutation.batch", "split(64)", (RUN, "x = torch.cat([layer(some) for some in x.split(64)[::-1]])")),
    "table_too_short": ("shape.output", "self.table", ("columns, dim), pers", "columns, dim)[:256], pers")),
    "keys_chunked_too": ("permutation.reach", "logits =", (MIX, f"mixed = {CHUNKS}")),
    "keys_cut_short": ("permutation.reach", ":300]", (MIX, "mixed = self.mix(q, k[:, :, :300], v[:, :, :300])")),
    "long_path_scales_again": ("equivalence.forward", "q / 2", (MIX, "mixed = self.mix(q / 2 if x.shape[1] > 200 else q, k, v)")),
    "tiles_not_rescaled": ("equivalence.forward", "", (*ONLINE, "total * fade +", "total +")),
    # parameters
    "projection_never_called": ("training.parameters", "self.thin(", ("self.out(mixed.transpose(1, 2).flatten(2))", "mixed.transpose(1, 2).flatten(2)")),
    "final_norm_never_called": ("training.parameters", "self.head(", ("x = self.last(x)", "pass")),
    "layer_scale_never_called": ("training.parameters", "x = x + skip_some", ("self.gain * self.mlp", "self.mlp")),
    "gate_never_called": ("training.parameters", "self.mlp(", in_the_layer("self.gate = nn.Linear(dim, hidden)")),
    "inner_norm_never_called": ("training.parameters", "self.mlp(", in_the_layer("self.inner = nn.LayerNorm(hidden)")),
    "attention_gate_never_called": ("training.parameters", "self.out(", in_the_mixer("self.gate = nn.Sequential(nn.Linear(dim, heads), nn.Sigmoid())")),
    "attention_norm_never_called": ("training.parameters", "self.out(", in_the_mixer("self.inner = nn.LayerNorm(dim)")),
    "class_token_left_empty": ("training.parameters", "torch.empty(", ("torch.zeros(1, 1, dim)", "torch.empty(1, 1, dim)")),
    "class_token_of_the_old_constructor": ("training.parameters", "torch.Tensor(", ("torch.zeros(1, 1, dim)", "torch.Tensor(1, 1, dim)")),
    "class_token_half_filled": ("training.parameters", "torch.empty(", ("torch.zeros(1, 1, dim)", "torch.empty(1, 1, dim)", *building("nn.init.normal_(self.token[..., ::2])"))),
    "class_token_missed_by_init_weights": ("training.parameters", "torch.empty(", ("torch.zeros(1, 1, dim)", "torch.empty(1, 1, dim)", *method("init_weights", "nn.init.zeros_(self.head.bias)"))),
    "head_never_called": ("training.parameters", "pooled = ", ("return self.head(pooled)", "return pooled")),
    "late_blocks_never_called": ("training.parameters", "def __init__", ("layer in self.layers:", "layer in self.layers[:4]:")),
    "random_table_unsaved": ("training.parameters", "self.table", ("waves(rows, columns, dim), pers", "torch.randn(rows * columns, dim), pers")),
    # masks
    "mask_on_the_stream": ("training.dropout", "x = skip_some", (MLP_SUM, "skip_some(x + self.gain * self.mlp(self.second(x)), self.rate, self.training)")),
    "mask_on_the_skip": ("training.dropout", "self.mixer.thin(x)", ("x + skip_some(self.mixer(", "self.mixer.thin(x) + skip_some(self.mixer(")),
    "mask_on_the_logits": ("training.dropout", "self.thin_weights", (SOFTMAX, "self.thin_weights(logits).softmax(-1)")),
    "keeps_at_the_drop_rate": ("training.dropout", "branch * kept", (">= rate", "< rate", "/ (1 - rate)", "/ rate")),
    "weights_dropped_twice": ("training.dropout", "self.thin_weights", (SOFTMAX, f"self.thin_weights({SOFTMAX})")),
    "rate_falls": ("training.dropout", "branch * kept", ("drop_path * number", "drop_path * (depth - 1 - number)")),
    "whole_numbers_unscaled": ("training.dropout", "branch * kept", (KEPT, "kept = torch.randint(100, (len(branch), 1, 1)) >= 100 * rate", " / (1 - rate)", "")),
    "numpy_mask_unscaled": ("training.dropout", "branch * kept", (KEPT, NUMPY_KEPT, " / (1 - rate)", "")),
    "numpy_mask_scaled_twice": ("training.dropout", "branch * kept", (KEPT, NUMPY_KEPT, "/ (1 - rate)", "/ (1 - rate) ** 4")),
    "numpy_mask_on_a_line_of_eval_unscaled": ("training.dropout", "return branch *", ("    if not training or not rate:", "    return branch * (torch.from_numpy(np.random.rand(len(branch), 1, 1) > rate).to(branch) if training else 1)\n    if not rate:")),
    "assigned_zeros_unscaled": ("training.dropout", "] = 0", (KEPT, "branch = branch.clone()\n    branch[torch.rand(len(branch)) < rate] = 0", "branch * kept / (1 - rate)", "branch")),
    "assigned_zeros_of_numpy_unscaled": ("training.dropout", "] = 0", (KEPT, "branch = branch.clone()\n    branch[np.random.rand(len(branch)) < rate] = 0", "branch * kept / (1 - rate)", "branch")),
    "numpy_mask_shared": ("training.dropout", "branch * kept", (KEPT, "kept = float(np.random.rand() >= rate)")),
    "layers_dropped_by_python": ("training.dropout", "layer(x)", (RUN, "x = x if self.training and random.random() < 0.2 else layer(x)")),
    "layers_dropped_by_one_draw": ("training.dropout", "layer(x)", (RUN, "x = x if self.training and torch.rand(()) < 0.2 else layer(x)")),
    "positions_after_patch_dropout": ("training.dropout", "gather", dropping_patches("DROP", "x = x + self.table[: x.shape[1]]", JOIN)),
    "positions_after_patch_dropout_by_numpy": ("training.dropout", "gather", [text.replace("torch.rand(x.shape[:2])", "torch.from_numpy(np.random.rand(*x.shape[:2]))") for text in dropping_patches("DROP", "x = x + self.table[: x.shape[1]]", JOIN)]),
    "positions_after_patch_dropout_behind_a_stem": ("training.dropout", "gather", (*STEM, *dropping_patches("DROP", "x = x + self.table[: x.shape[1]]", JOIN))),
    "class_token_dropped": ("training.dropout", "gather", dropping_patches(ADD_TABLE.strip(), JOIN, "DROP")),
    # gradients
    "softmax_overwritten": ("equivalence.gradients", "mul_", (SOFTMAX, "logits.softmax(-1).mul_(1)")),
    "softmax_overwritten_in_float32_alone": ("equivalence.gradients", "mul_", (SOFTMAX, "(logits.softmax(-1).mul_(1) if q.dtype == torch.float32 else logits.softmax(-1))")),
    "opaque_step_without_a_derivative": ("equivalence.gradients", "igamma", (RUN, "x = layer(x) + torch.igamma(x.abs() + 1, x.new_ones(()))")),
    # paths
    "images_mixed_under_no_grad": ("equivalence.paths", "roll", (MIX, "mixed = self.mix(q, k, v if torch.is_grad_enabled() else v.roll(1, 0))")),
    "images_mixed_under_autocast": ("equivalence.paths", "roll", ("return self.head(pooled)", "if torch.is_autocast_enabled('cpu'):\n            pooled = pooled + 50 * (pooled.roll(1, 0) - pooled)\n        return self.head(pooled)")),
    "checkpoint_without_a_graph": ("equivalence.paths", "checkpoint", (*FROZEN_STEM, RUN, "x = checkpoint(layer, x, use_reentrant=True)")),
    "checkpoint_redraws_masks": ("equivalence.paths", "checkpoint", ("dropout=0.0,\n        attn", "dropout=0.5,\n        attn", RUN, "x = checkpoint(layer, x, use_reentrant=True, preserve_rng_state=False) if self.training else layer(x)")),
    "view_of_the_image": ("equivalence.paths", "images.view", first("images = images.view(len(images), -1).view(images.shape)")),
    "put_under_autocast": ("equivalence.paths", "index_copy", (JOIN, "x = self.token.repeat(len(x), x.shape[1] + 1, 1).index_copy_(1, torch.arange(x.shape[1]) + 1, x.to(self.cut(images).dtype))")),
    # precision
    "mask_beyond_float16": ("equivalence.precision", "masked_fill", (SOFTMAX, "self.thin_weights(logits.masked_fill(logits.isnan().detach() & False, -1e9).softmax(-1))")),
    "angles_in_bfloat16": ("equivalence.precision", "angles.cos", rotating("torch.arange(x.shape[1] - 1).to(x.dtype)[:, None] * self.pitch", 'self.register_buffer("pitch", pitch)')),
    # state
    "image_changed": ("training.state", "images.float()", first("images = images.float().sub_(0.5).to(images.dtype)")),
    "cache_outlives_the_batch": ("training.state", "torch.cat", (JOIN, 'self.held = getattr(self, "held", len(x))\n        x = torch.cat([self.token.expand(self.held, -1, -1), x], dim=1)')),
    "cache_outlives_the_weights": ("training.state", "self.cached", (JOIN, f'if torch.is_grad_enabled() or not hasattr(self, "cached"):\n            self.cached = self.token + 0\n        {CACHED_TOKEN}')),
    "output_reused": ("training.state", "self.head(", ("return self.head(pooled)", 'if torch.is_grad_enabled():\n            return self.head(pooled)\n        logits = self.head(pooled)\n        return self.__dict__.setdefault(logits.shape, logits).copy_(logits)')),
    "mask_outlives_its_step": ("training.state", "branch * kept", (KEPT, "kept = MASKS.get(len(branch), None)\n    if kept is None:\n        kept = MASKS[len(branch)] = torch.rand(len(branch), 1, 1) >= rate\n    else:\n        MASKS.clear()", "def skip_some", "MASKS = {}\n\n\ndef skip_some", "x = x + skip_some(self.mixer(self.first(x)), self.rate, self.training)", "x = x + self.mixer(self.first(x))")),
    "generator_seeded_in_each_call": ("training.state", "self.thin", first("torch.manual_seed(0)")),
    "drop_path_of_a_seeded_generator": ("training.state", "branch * kept", (KEPT, "kept = torch.empty(len(branch), 1, 1).bernoulli_(1 - rate, generator=torch.Generator().manual_seed(1))")),
    "numpy_seeded_in_each_call": ("training.state", "branch * kept", (KEPT, "np.random.seed(1)\n    kept = torch.from_numpy(np.random.rand(*branch.shape)) >= rate")),
    # the start
    "two_zeros_in_a_row": ("training.start", "self.second", building("for one in self.layers: nn.init.zeros_(one.gain), nn.init.zeros_(one.mlp[2].weight), nn.init.zeros_(one.mlp[2].bias)")),
    "table_of_nans": ("training.start", "self.token", building("self.token.data[..., 0] = torch.nan")),
    # grids
    "table_for_the_transposed_grid": ("permutation.geometry", "self.table", ("waves(rows, columns, dim), pers", "waves(columns, rows, dim), pers")),
    "table_cut_from_a_larger": ("permutation.geometry", "self.table", ("waves(rows, columns, dim), pers", "waves(rows + 1, columns + 1, dim)[: rows * columns], pers")),
    "table_made_for_each_image": ("permutation.geometry", "waves", (*ANY_SIZE, ADD_TABLE, "x = x + waves(*self.cut(images).shape[:1:-1], x.shape[2]).to(x)\n")),
    "offsets_share_entries": ("permutation.geometry", "self.index", relative_bias("(down + rows - 1) * columns + across + columns - 1")),
    "offsets_wrap_in_a_byte": ("permutation.geometry", "self.index", relative_bias("((down + rows - 1) * (2 * columns - 1) + across + columns - 1) % 256")),
    "factor_rounds_down": ("scaling.resolution", "interpolate", ("image_size=(24, 24)", "image_size=(44, 44)", *resampling("scale_factor=(rows / self.grid[0], columns / self.grid[1])"))),
    "as_many_patches_taken_for_its_own": ("scaling.resolution", "self.table", (*resampling("size=(rows, columns)"), "x = x + F.interpolate", "x = x + self.table if x.shape[1] == len(self.table) else x + F.interpolate")),
    "columns_dropped": ("shape.refusal", "self.cut", ("images.shape[-2:] != self.size", "images.shape[-2] != self.size[0]")),
}  # fmt: skip

# These must pass, with no warning that the model as it stands does not get.
SHIPPED_SOUND = {
    "as_it_stands": (),
    "width_rounded": ("int(dim * mlp_ratio)", "-(-int(dim * mlp_ratio) // 128) * 128"),
    "width_overrides_ratio": (*taking("mlp_dim=None"), "heads, mlp_ratio, act", "heads, (mlp_dim + 0.1) / dim if mlp_dim else mlp_ratio, act"),
    "flag_beside_another": (*taking("lean=True"), "qkv_bias=qkv_bias, ", "qkv_bias=qkv_bias and not lean, "),
    "rate_beside_a_flag": (*taking("use_dropout=False"), "dropout=dropout)", "dropout=dropout * use_dropout)"),
    "start_in_a_norms_gain": ("self.gain = nn.Parameter(torch.full((dim,), start))", "nn.init.constant_(self.second.weight, start)", "self.gain * self.mlp", "self.mlp"),
    "one_drop_path_rate": ("drop_path * number / max(depth - 1, 1)", "drop_path"),
    "drop_path_on_a_whole_block": (RUN, "x = x + skip_some(layer(x) - x, 0.2, True) if self.training else layer(x)"),
    "whole_numbers": (KEPT, "kept = torch.randint(1000, (len(branch), 1, 1)) >= round(1000 * rate)", "(1 - rate)", "(1 - round(rate, 3))"),
    "numpy_mask": (KEPT, NUMPY_KEPT),
    "assigned_mask": (KEPT, "branch = branch / (1 - rate)\n    branch[torch.rand(len(branch)) < rate] = 0", "branch * kept / (1 - rate)", "branch"),
    "python_mask": (KEPT, "kept = torch.tensor([random.random() >= rate for _ in branch]).view(-1, 1, 1)"),
    "keys_dropped_before_the_softmax": (SOFTMAX, "self.thin_weights(logits.masked_fill((torch.rand(logits.shape) < 0.05) & self.training, -1e4).softmax(-1) if self.training else logits.softmax(-1))"),
    "patch_dropout": dropping_patches(ADD_TABLE.strip(), "DROP", JOIN),
    "patch_dropout_behind_a_stem": (*STEM, *dropping_patches(ADD_TABLE.strip(), "DROP", JOIN)),
    "own_generator_mask": (KEPT, "kept = torch.rand(len(branch), 1, 1, generator=OWN) >= rate", "def skip_some", "OWN = torch.Generator()\n\n\ndef skip_some"),
    "token_set_by_init_weights": ("torch.zeros(1, 1, dim)", "torch.empty(1, 1, dim)", *method("init_weights", "nn.init.normal_(self.token)")),
    "spare_token_left_empty": building("self.blank = nn.Parameter(torch.empty(dim))"),
    "empty_buffer_written_before_it_is_read": (*building('self.register_buffer("room", torch.empty(len(self.table) + 1, dim), persistent=False)'), ADD_TABLE, "self.room[1:] = self.table\n        x = x + self.room[1:].clone()\n"),
    "cudnn_switched_off": (CUT, f"        with torch.backends.cudnn.flags(enabled=False):\n    {CUT}"),
    "queries_chunked": (MIX, "mixed = torch.cat([self.mix(some, k, v) for some in q.split(128, 2)], 2)"),
    "softmax_in_tiles": ONLINE,
    "mask_token_blended_in_at_zero": (*building("self.blank = nn.Parameter(torch.zeros(dim))"), ADD_TABLE, "hidden = x.new_zeros(x.shape[1], 1)\n        x = x * (1 - hidden) + self.blank * hidden + self.table\n"),
    "micro_batches": (RUN, "x = torch.cat([layer(some) for some in x.split(32)])"),
    "large_batch_refused": first("assert len(images) <= 64, 'too many'"),
    "checkpoint_behind_a_frozen_stem": (*FROZEN_STEM, RUN, "x = checkpoint(layer, x, use_reentrant=False)"),
    "zero_head_and_gains": ("init_values=0.1", "init_values=0.0", *building("nn.init.zeros_(self.head.weight)")),
    "auxiliary_head": (*building("self.helper = nn.Linear(dim, 3)"), "return self.head(pooled)", "return (self.helper(x[:, 1]), self.head(pooled)) if self.training else self.head(pooled)"),
    "spare_layers_times_zero": (*building("self.spare = nn.Linear(dim, 3)"), "return self.head(pooled)", "return self.head(pooled) + 0 * sum(one.sum() for one in self.spare.parameters())"),
    "running_statistics": (*building('self.register_buffer("seen", torch.zeros(()))'), *first("self.seen += len(images) * self.training")),
    "cache_keyed_by_its_weights": (JOIN, f'if torch.is_grad_enabled() or not torch.equal(getattr(self, "cached", self.token + 1), self.token):\n            self.cached = self.token + 0\n        {CACHED_TOKEN}'),
    "pixels_checked": first("assert 0 <= images.min() <= images.max() <= 1"),
    "offsets_by_distance": relative_bias("abs(down) * columns + abs(across)"),
    "offsets_one_by_one": relative_bias("(down + rows - 1) * (2 * columns - 1) + across + columns - 1"),
    "angles_in_float32": rotating("torch.arange(x.shape[1] - 1)[:, None] * self.pitch", "self.pitch = pitch"),
    "scripted_mlp": ("        self.gain = ", "        self.mlp = torch.jit.script(self.mlp)\n        self.gain = "),
    "deterministic": ("class Mixer(", "torch.use_deterministic_algorithms(True)\n\n\nclass Mixer("),
    "eps_from_float32": ("norm_eps=1e-6", "norm_eps=float(np.float32(1e-6))"),
}  # fmt: skip
