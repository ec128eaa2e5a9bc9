"""Everything that a binary of the scorer depends on, and the preconditions on its sizes. No DSL in here."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES, Limits
from dsa_indexer.kernels.select.sizes import require

FP8 = "float8_e4m3fn"
KEY_ITEM_BYTES = {FP8: 1, "bfloat16": 2, "float16": 2}
MXFP4 = "float4_e2m1fn_x2"  # such keys go with FP8 queries
KEY_DTYPES = (*KEY_ITEM_BYTES, MXFP4)
MX_GROUP_ITEMS = 32  # that share an exponent
MX_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits of a code
MX_HEADROOM = 6  # the largest of them fits FP8 even times 2 to this
MX_ENTRIES = 256  # of the table by which keys are widened: see mxfp4.py
MX_ENTRY_BYTES = 16
DIMS = (64, 128, 256)
MAX_HEADS = 64
MAX_QUERY_ROWS = 2**28
MAX_KEYS = 2**30  # that a row can see
MAX_PAGE_SIZE = 256
MMA_KEYS = 64  # the M of a warpgroup's product
PART_KEYS = 16  # TMA copies a tile in parts of so many keys, if a page holds less than the tile
MMA_STEP_BYTES = 32  # of each vector, for one instruction
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = 128
QUAD = 4  # consecutive lanes that hold the products of the same keys
LARGEST_DECODE = 256  # in requests. More rows than so many, each naming its request, are likely to be a prefill.
MAX_CHAIN = 32  # heads that are summed one after the other: see heads.py

KeyLayout = Literal["packed", "paged", "small_pages"]  # small pages have fewer keys than a part
Gathering = Literal["listed", "marked"]
Mma = Literal["wgmma", "mma_sync", "mma_sync_widened"]  # the last turns FP8 into fp16 first


@dataclass(frozen=True)
class ScoreConfig:
    """A variant of the scorer. Those of one dtype, dim, heads, arch and mma give a score the same bits."""

    entry: ClassVar[str] = "dsa_indexer.kernels.score.entry"
    sources: ClassVar[tuple[str, ...]] = (
        "kernels/*.py",
        "kernels/primitives/*.py",
        "kernels/select/*.py",
        "kernels/score/*.py",
    )

    dtype: str
    dim: int
    heads: int  # rounded up to a power of two
    arch: str
    layout: KeyLayout
    mma: Mma
    width: int  # vectors in a query tile, which is the N of a warpgroup's product
    tile_keys: int
    warpgroups: int  # of math warps. The producers follow them.
    max_stages: int
    max_items: int  # row tiles that one grid of blocks shares out
    arena_bytes: int  # shared memory for key tiles and query tiles
    like: str | None = None  # another arch, whose limits and instructions it keeps to, so that `arch` can test them
    sparsity: int = 1  # it scores one key in so many: see `schedule.sampled_column`
    gathers: Gathering | None = None  # it scores only some columns: see gather.py
    mxfp4: bool = False  # the keys are, and the math warps widen them to the `dtype`: see mxfp4.py
    producers: int = WARPGROUP_WARPS  # warps. Copying key by key takes many instructions, which more of them share.

    def __post_init__(self) -> None:
        width = self.width
        heads = self.heads
        stages = self.max_stages
        require(self.dim in DIMS, f"a dim of {self.dim}: a vector must fill whole swizzle patterns")
        require((heads & (heads - 1)) == 0 and 0 < heads <= MAX_HEADS, f"{heads} heads: rows must divide a query tile")
        require(width in (16, 32, 64, 128) and width >= heads, f"a width of {width}: it must hold whole rows")
        require(
            min(heads, MAX_CHAIN) <= 2 * width // QUAD,
            f"a width of {width} for {heads} heads: a chain of heads may span two lanes at most",
        )
        require(self.tile_keys in (64, 128), f"tiles of {self.tile_keys} keys: columns are divided by a shift")
        require(self.tile_keys == MMA_KEYS or self.layout != "paged", "a tile of over 64 keys: pages are cut for 64")
        require(self.layout != "paged" or not self.gathers, "gathering whole pages: any key may lie on another")
        require(not self.mxfp4 or self.dtype == FP8, f"MXFP4 keys with {self.dtype} queries: they become FP8")
        require(self.producers in (4, 8), f"{self.producers} producers: they are whole warpgroups")
        require(self.producers == 4 or width < 128, f"{self.producers} producers: wide products need their registers")
        require(self.gathers != "marked" or self.stages(2) == 8, "marks in other than 8 stages: each producer has two")
        require(self.warpgroups in (2, 4), f"{self.warpgroups} warpgroups: query tiles must divide them")
        require(stages % self.warpgroups == 0, f"{stages} stages: each must always meet the same warps")
        require(stages <= self.warps, f"{stages} stages: each has a warp that sets its barriers up")
        require(self.max_items <= self.threads, f"{self.max_items} items: each has a thread that measures it")
        require(self.stages(1) > 0, f"an arena of {self.arena_bytes} bytes: each warpgroup needs a stage")
        require(self.arena_bytes % 1024 == 0, f"an arena of {self.arena_bytes} bytes: tiles start on 1,024")
        require(
            self.shared_bytes + DRIVER_SHARED_BYTES <= self.limits.shared_per_sm,
            f"a block of {self.shared_bytes} bytes: an SM has {self.limits.shared_per_sm}",
        )

    def __str__(self) -> str:
        return self.label  # profilers show it in the kernel's name

    @property
    def label(self) -> str:
        arch = f"{self.arch}-like-{self.like}" if self.like else self.arch
        gathers = "-columns" if self.gathers else ""
        return f"score-{self.key_dtype}-h{self.heads}-d{self.dim}-{arch}-{self.layout}{self.width}{gathers}"

    @property
    def warm_flags(self) -> str:
        page_size = {"packed": "", "paged": f" --page-size {MMA_KEYS}", "small_pages": " --page-size 1"}[self.layout]
        return f"--heads {self.heads} --dim {self.dim} --key-dtype {self.key_dtype}{page_size}"

    @property
    def key_dtype(self) -> str:
        return MXFP4 if self.mxfp4 else self.dtype

    @property
    def limits(self) -> Limits:
        return ARCHS[self.like or self.arch]

    @property
    def paged(self) -> bool:
        return self.layout != "packed"

    @property
    def uses_tma(self) -> bool:
        return self.mma == "wgmma" and self.layout != "small_pages" and self.sparsity == 1 and not self.gathers

    @property
    def may_lack_keys(self) -> bool:
        """Whether a column that is scored may have no key, and so get -inf."""
        return self.paged or self.gathers == "listed"

    @property
    def warps(self) -> int:
        return self.warpgroups * WARPGROUP_WARPS + self.producers

    @property
    def threads(self) -> int:
        return self.warps * WARPGROUP_THREADS // WARPGROUP_WARPS

    @property
    def key_bytes(self) -> int:
        """Return the bytes of a key or a query, as the tensor cores take it."""
        return self.dim * KEY_ITEM_BYTES[self.dtype]

    @property
    def stored_key_bytes(self) -> int:
        """Return the bytes of a key in memory and in its stage."""
        return self.key_bytes // 2 if self.mxfp4 else self.key_bytes

    @property
    def scale_bytes(self) -> int:
        return scale_bytes(self.dim, self.mxfp4)

    @property
    def fills_scales(self) -> bool:
        """Whether a key's scale or exponents are whole words, which can be copied without a register."""
        return not self.mxfp4 or self.dim >= 4 * MX_GROUP_ITEMS

    @property
    def key_tile_bytes(self) -> int:
        return self.tile_keys * self.stored_key_bytes

    @property
    def query_tile_bytes(self) -> int:
        return query_tile_bytes(self.key_bytes, self.width, self.mma)

    @property
    def query_tile_rows(self) -> int:
        return self.width // self.heads

    @property
    def lane_rows(self) -> int:
        """Count the rows that a lane scores: see heads.py."""
        return max(1, self.query_tile_rows // QUAD)

    @property
    def lane_keys(self) -> int:
        """Count the keys of a tile that a lane scores for each of its rows."""
        return self.tile_keys // MMA_KEYS * (1 if self.heads > MAX_CHAIN else 2)

    @property
    def shared_bytes(self) -> int:
        weights = self.warpgroups * self.width
        sizes = (self.max_stages, self.tile_keys, weights, self.max_items)
        return self.arena_bytes + fixed_bytes(*sizes, self.dim, self.mxfp4)

    def stages(self, query_tiles: int) -> int:
        """Count the key tiles that the arena holds beside so many query tiles, as many for each warpgroup."""
        fitting = (self.arena_bytes - query_tiles * self.query_tile_bytes) // self.key_tile_bytes
        return min(self.max_stages, fitting // self.warpgroups * self.warpgroups)


@dataclass(frozen=True)
class WideningConfig:
    """The binary of widening.py."""

    entry: ClassVar[str] = "dsa_indexer.kernels.score.widening"
    sources: ClassVar[tuple[str, ...]] = ScoreConfig.sources

    dim: int
    arch: str

    def __str__(self) -> str:
        return self.label

    @property
    def label(self) -> str:
        return f"widening-d{self.dim}-{self.arch}"

    @property
    def warm_flags(self) -> str:
        return f"--heads 1 --dim {self.dim} --key-dtype {MXFP4}"


def query_tile_bytes(key_bytes: int, width: int, mma: Mma) -> int:
    return width * key_bytes * (2 if mma == "mma_sync_widened" else 1)


def scale_bytes(dim: int, mxfp4: bool) -> int:
    """Return the bytes that a stage has for a key's scale, or for its exponents."""
    return max(4, dim // MX_GROUP_ITEMS) if mxfp4 else 4


def fixed_bytes(stages: int, tile_keys: int, weights: int, items: int, dim: int, mxfp4: bool) -> int:
    """Return the bytes of shared memory beside the arena. block.py checks them against its struct."""
    scales_and_flags = (scale_bytes(dim, mxfp4) + 4) * tile_keys * stages
    widening = MX_ENTRIES * MX_ENTRY_BYTES if mxfp4 else 0
    barriers = 2 * 8 * stages
    warp_sums = 4 * 32
    item_count = 16
    return scales_and_flags + barriers + 4 * weights + 16 * items + warp_sums + item_count + widening
