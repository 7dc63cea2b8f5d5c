"""Compiles the programs of a language trainer's step from shapes, and adds up their memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.llm.generation import layout, slots, unmasking
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models import checkpoint, sharding
from jaxrl.llm.training import descent, micro_batches, packing, sizing, updates
from jaxrl.llm.training.denoising import view
from jaxrl.llm.training.rows import Prompts, Rows
from jaxrl.llm.training.token_trees import TokenTrees


def bytes_of(tree):
    """On each device, of shapes that have shardings."""
    arrays = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


class Step:
    """Each phase gives the most that a device holds: what stays there, and a program's own."""

    def __init__(self, trainer, task, devices, compile):
        self.trainer, self.compile, context = trainer, compile, trainer.context(task)
        self.dataset, self.architecture = context.dataset, context.base.architecture
        self.plan, self.job = context.base.plan(self.dataset), context.base.job(self.dataset)
        self.mesh, self.everywhere = None, jax.sharding.make_single_device_sharding(devices[0])
        if shape := trainer.mesh:
            grid = np.array(devices[: math.prod(shape)]).reshape(shape)
            self.mesh = sharding.checked_mesh(Mesh(grid, ("data", "model")))
            self.everywhere = sharding.sharding(self.mesh, ())

        rank, reference = trainer.lora_rank, context.base.setup.reference
        model = self._checkpoint(trainer.dtype if rank else "float32")
        if rank:
            adapters = jax.eval_shape(lambda: model.with_lora(jax.random.key(0), rank).adapters)
            model = model.replace(adapters=self._placed(adapters))
        self.model, self.frozen = (
            model,
            model.replace(**{"adapters": None} if rank else {"params": {}}),
        )
        params, optimizer = updates.trained(model), trainer.make_optimizer()
        bare = jax.tree.map(lambda x: x.update(sharding=None), params)
        self.weights = self._placed(jax.eval_shape(updates.Trainable.create, bare, optimizer))
        self.reference = reference and self._checkpoint(reference)
        self.rows = self._whole(jax.eval_shape(self._batch))
        self.resident = bytes_of((self.frozen, self.weights, self.reference, self.rows))
        self.options = updates.UpdateOptions(
            loss=trainer.objective,
            sampling=getattr(trainer, "sampling", Sampling()),
            optimizer=optimizer,
            length_limit=self.rows.tokens.shape[1],
            rows_at_once=self.plan.rows,
        )

    def measure(self):
        return {name: int(getattr(self, name)()) for name in sorted(self.plan.phases)}

    def scoring(self):
        model, sampling = self.reference or self.model, self.options.sampling
        if sizing.is_packed(self.architecture):
            lowered = packing.tree_scores.lower(model, self._trees(), sampling)
        else:
            lowered = micro_batches.log_probs_of.lower(model, self.rows, sampling, self.plan.rows)
        return self.resident + self._added(lowered)

    def gradient(self):
        if not sizing.is_packed(self.architecture):
            arguments = self._key(), self.weights, self.frozen, self.rows, self.options
            return self.resident + self._added(updates.learn.lower(*arguments))
        params, scores = self.weights.params, (self.rows.log_probs,) * 2
        lowered = packing.add_gradient.lower(
            params, scores, params, self.frozen, self._trees(), self.rows, self.options
        )
        return self.resident + bytes_of((params, scores)) + self._added(lowered)

    def step(self):
        total, optimizer = self.weights.params, self.options.optimizer
        if optimizer.rule != "adam" or not sizing.is_packed(self.architecture):
            lowered = [descent.descend_at_once.lower(self.weights, total, np.True_, optimizer)]
        else:
            parts = (
                total[:1] if self.trainer.lora_rank else [total["embedding"], total["layers"][0]]
            )
            count, adam = self.weights.moments.count, optimizer.replace(max_grad_norm=None)
            lowered = [descent._adam.lower((x, x, x), count, x, 1.0, adam) for x in parts]
        return self.resident + bytes_of(total) + max(map(self._added, lowered))

    def sampling(self):
        """Of the draw with the most rows."""
        draw = max(self.job.draws, key=lambda x: x.prompts * x.per_prompt)
        if not self.architecture.causal:
            return self.resident + self._unmasking(draw)
        model, sizes = self.model, (draw.prompts, self.dataset.prompt_length, draw.limit)
        count = layout.count_slots(model, draw.prompts * draw.per_prompt, *sizes)
        shapes = layout.Layout.create(model, count, *sizes)
        programs = slots.lower_programs(model, shapes, self.options.sampling)
        compiled = {name: self.compile(x).memory_analysis() for name, x in programs.items()}
        mixers = self.architecture.mixers
        launches = [mixers[k : k + shapes.blocks] for k in range(0, len(mixers), shapes.blocks)]
        cache = sum(compiled[f"decode {','.join(x)}"].alias_size_in_bytes for x in launches)
        pairs = zip(
            *map(jax.tree.leaves, (model.params, layout.decoding_weights(model))), strict=True
        )
        copies = [new for old, new in pairs if layout.needs_copy(old, new)]
        copies = bytes_of(copies if self.mesh else self._whole(copies))
        return self.resident + copies + cache + max(map(_own_bytes, compiled.values()))

    def _unmasking(self, draw):
        ids = np.zeros(draw.prompts * draw.per_prompt, np.int32)
        sequence = jax.eval_shape(lambda: self.dataset.masked(self.dataset.prompts(ids)))
        how = self.trainer.unmasking.plan(draw.limit), self.options.sampling, (1,)
        arguments = self._key(), self.model, self._whole(sequence), *how
        return self._added(unmasking.unmask_until.lower(*arguments))

    def _added(self, lowered):
        return _own_bytes(self.compile(lowered).memory_analysis())

    def _checkpoint(self, stored_as):
        model = checkpoint.abstract_model(self.architecture, stored_as, self.mesh)
        return self._placed(model).replace(dtype=self.trainer.dtype, remat=self.plan.remat)

    def _batch(self):
        each, length = self.trainer.rows_of_a_prompt(self.dataset)
        ids = jnp.zeros(self.trainer.batch_size, jnp.int32)
        prompts, tokens = self.dataset.prompts(ids), jnp.zeros((len(ids) * each, length), jnp.int32)
        if self.architecture.causal:
            rows = Rows.given(Prompts(**vars(prompts)), tokens)
        else:
            rows = view(ids, self.dataset.masked(prompts), tokens)
            rows = rows.replace(
                advantages=rows.rewards, notes=rows.notes | {"weight": rows.rewards}
            )
        has_reference = self.trainer.objective.needs_reference
        return rows.replace(reference_log_probs=rows.log_probs if has_reference else None)

    def _trees(self):
        """The largest packs that the plan allows, with every token scored."""
        shape = sharding.data_size(self.mesh), self.plan.tokens
        names = "tokens", "depths", "ends", "sources", "targets", "places"
        arrays = dict.fromkeys(names, jax.ShapeDtypeStruct(shape, jnp.int32))
        return self._whole(TokenTrees(**arrays, branches=not self.architecture.has_delta_rule))

    def _key(self):
        return self._whole(jax.eval_shape(jax.random.key, 0))

    def _placed(self, tree):
        if self.mesh is None:
            return self._whole(tree)
        places = sharding.of_weights(self.mesh, self.architecture, tree)
        return jax.tree.map(lambda x, place: x.update(sharding=place), tree, places)

    def _whole(self, tree):
        return jax.tree.map(lambda x: x.update(sharding=self.everywhere), tree)


def _own_bytes(sizes):
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
