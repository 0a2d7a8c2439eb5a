"""What `encode=` and an edit's `dictionary=` name: each encoder, with the taps that it reads and rebuilds."""

from collections.abc import Mapping
from dataclasses import dataclass

from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.options import IngestOptions
from actdb.ingest.parsing import names_with_places, split_words
from actdb.readouts.encoder import Encoder
from actdb.store.contents.dictionaries import SITE_OF_MODULE
from actdb.store.format.records import FeatureSet
from actdb.store.store import Store


@dataclass(frozen=True)
class PlacedEncoder:
    encoder: Encoder
    tap: Tap
    output: Tap  # another only for a transcoder

    @property
    def recipe(self) -> list[object]:
        saved = self.encoder.saved
        return [self.encoder.name, saved.id if saved else None, self.tap.site, self.tap.layer]

    def feature_set(self, widths: Mapping[Tap, int]) -> FeatureSet:
        return self.encoder.set_at(self.tap.site, self.tap.layer, widths[self.tap])


def resolve_encoders(store: Store, options: IngestOptions, anatomy: Anatomy) -> list[PlacedEncoder]:
    found: dict[tuple[str, str, int], PlacedEncoder] = {}
    for name, settings in names_with_places(options.encode, lambda name: False):
        encoder = Encoder.named(store, name)
        if encoder.saved:
            example = option("encode", f"{name}:site=resid_post:layers=3")
            placed = [place(encoder, settings, anatomy, example, options.kept_sites, options.layers)]
        else:
            sites = split_words(settings.get("site", options.kept_sites or "mlp_hidden"))
            taps = anatomy.taps(sites, settings.get("layers", options.layers))
            placed = [PlacedEncoder(encoder, tap, tap) for tap in taps]
        found |= {(name, one.tap.site, one.tap.layer): one for one in placed}
    return [found[key] for key in sorted(found)]


def place(
    encoder: Encoder,
    settings: Mapping[str, str],
    anatomy: Anatomy,
    example: str,
    sites: list[str] | None = None,
    layers: object = None,
) -> PlacedEncoder:
    """A dictionary lies where `settings` say, or else where it was trained, or else at the call's sites and layers."""
    saved = encoder.saved
    assert saved
    sites = split_words(settings.get("site", saved.site or sites or "resid_post"))
    taps = anatomy.taps(sites, settings.get("layers", layers if saved.layer is None else saved.layer))
    if len(taps) != 1:
        raise Error(
            f"Dictionary {saved.name!r} would be applied at {len(taps)} places, and is trained at one. Save it with "
            f"its site and layer, or name them: {example}"
        )
    tap = _named_if_same(taps[0], anatomy)
    if notice := saved.misplaced(tap.site, tap.layer):
        notify(notice)
    if tap.width:
        encoder.set_at(tap.site, tap.layer, tap.width)
    output = _named_if_same(anatomy.tap(saved.output_site, tap.layer), anatomy) if saved.output_site else tap
    return PlacedEncoder(encoder, tap, output)


def _named_if_same(tap: Tap, anatomy: Anatomy) -> Tap:
    """An MLP's output is `mlp_out`, except in the families that normalise it before they add it."""
    if tap.site not in SITE_OF_MODULE:
        return tap
    named = anatomy.tap(SITE_OF_MODULE[tap.site], tap.layer)
    return named if f"{named.module}.".startswith(f"{tap.module}.") else tap
