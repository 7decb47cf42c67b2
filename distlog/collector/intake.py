"""Takes each rank's reports exactly once, though they may come by two ways."""

from distlog.transport.bundles import Bundle


class Intake:
    def __init__(self, world_size: int) -> None:
        self._expected = [0] * world_size

    def sort_out(self, bundle: Bundle) -> tuple[Bundle, list[int]]:
        """The part of a bundle that is to be used, and the ranks that must send theirs again.

        A repeat comes from a rank that went round its leader. Its values cannot be taken out of the sums.
        """
        fresh = [parcel for parcel in bundle.parcels if parcel.number >= self._expected[parcel.rank]]
        if len(fresh) < len(bundle.parcels):
            return Bundle(asking=bundle.asking, gone=bundle.gone), [parcel.rank for parcel in fresh]
        for parcel in fresh:
            self._expected[parcel.rank] = parcel.number + 1
        return bundle, []
