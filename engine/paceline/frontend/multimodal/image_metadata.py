"""Removes from a PNG or JPEG file the parts that its pixels do not depend on."""

import zlib

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_START_OF_SCAN = 0xDA
_JPEG_METADATA_MARKERS = (*range(0xE0, 0xF0), 0xFE)  # application segments, and comments
_ADOBE_SEGMENT_BYTES = 12  # it says which colour transform the pixels need


def without_metadata(data: bytes, *, keep_exif: bool) -> bytes:
    if data.startswith(_PNG_SIGNATURE):
        return _png_without_metadata(data, keep_exif)
    if data.startswith(_JPEG_SIGNATURE):
        return _jpeg_without_metadata(data, keep_exif)
    raise ValueError("it is neither PNG nor JPEG")


def _png_without_metadata(data: bytes, keep_exif: bool) -> bytes:
    """A chunk is its content's length, its type, its content, and a checksum of those last two."""
    kept, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while start < len(data):
        chunk = data[start : start + 12 + int.from_bytes(data[start : start + 4])]
        kind = chunk[4:8]
        is_sound_exif = kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind in _PNG_PIXEL_CHUNKS or (keep_exif and is_sound_exif):
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)


def _jpeg_without_metadata(data: bytes, keep_exif: bool) -> bytes:
    """Before the pixels, a segment is 0xFF, a marker, a length that counts itself, and its content."""
    kept, start = [_JPEG_SIGNATURE], len(_JPEG_SIGNATURE)
    while start + 4 <= len(data) and data[start] == 0xFF and data[start + 1] != _JPEG_START_OF_SCAN:
        segment = data[start : start + 2 + int.from_bytes(data[start + 2 : start + 4])]
        content = segment[4:]
        is_adobe = content.startswith(b"Adobe") and len(content) >= _ADOBE_SEGMENT_BYTES
        if (
            segment[1] not in _JPEG_METADATA_MARKERS
            or is_adobe
            or (keep_exif and content.startswith(b"Exif"))
        ):
            kept.append(segment)
        start += len(segment)
    return b"".join(kept) + data[start:]
