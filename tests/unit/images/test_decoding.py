"""Decoding of image files: formats, orientation, color, size limits and memory use."""

import io
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

import ddim_demo as dd
from ddim_demo.images import decoding
from ddim_demo.images.conversion import from_data_url, to_data_url, to_uint8
from ddim_demo.images.decoding import decode_image
from tests.support.helpers import run_python
from tests.support.images import QUADRANT_COLORS, UPRIGHT_IMAGE, make_disc_images

COMMON_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")


def make_identity_model(shape):
    return dd.wrap(lambda x, t: x, dd.Schedule.linear(), shape)


RGB_MODEL = make_identity_model((3, 32, 32))
GRAYSCALE_MODEL = make_identity_model((1, 32, 32))


def read_quadrant_colors(path, model=RGB_MODEL):
    """Return the color at the center of each quadrant, of shape (2, 2, 3)."""
    return to_uint8(dd.read_image(path, model))[0, :, 8::16, 8::16].permute(1, 2, 0).int().numpy()


def make_png_chunk(chunk_type, data):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def make_png(width, height, bit_depth, color_type, rows, extra_chunks=b""):
    header = make_png_chunk(
        b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    )
    pixels = make_png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra_chunks + pixels + make_png_chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *[(image_format, "RGB") for image_format in COMMON_FORMATS],
        ("JPEG", "CMYK"),
        ("TIFF", "CMYK"),
        ("PNG", "RGBA"),
        ("PNG", "P"),
    ],
)
def test_every_format_decodes_regardless_of_file_name(tmp_path, image_format, mode):
    path = tmp_path / "Фото #1 (50%).txt"
    image = UPRIGHT_IMAGE.quantize() if mode == "P" else UPRIGHT_IMAGE.convert(mode)
    image.save(path, image_format, **{"quality": 95} if image_format != "TIFF" else {})
    assert np.abs(read_quadrant_colors(path) - QUADRANT_COLORS).max() <= 5


@pytest.mark.parametrize("image_format", ["GIF", "MPO", "PNG", "WEBP", "TIFF"])
def test_multi_frame_file_decodes_to_first_frame(tmp_path, image_format):
    UPRIGHT_IMAGE.save(
        tmp_path / "a", image_format, save_all=True, append_images=[UPRIGHT_IMAGE.rotate(180)]
    )
    assert np.abs(read_quadrant_colors(tmp_path / "a") - QUADRANT_COLORS).max() <= 5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, image_format, orientation):
    pixels = np.array(UPRIGHT_IMAGE)
    stored_variants = [
        *(pixels, pixels[:, ::-1], pixels[::-1, ::-1], pixels[::-1]),
        *(pixels.swapaxes(0, 1), np.rot90(pixels), np.rot90(pixels)[:, ::-1], np.rot90(pixels, -1)),
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored_variants[orientation - 1]).save(
        tmp_path / "a", image_format, exif=exif.tobytes()
    )
    assert np.abs(read_quadrant_colors(tmp_path / "a") - QUADRANT_COLORS).max() <= 8


@pytest.mark.parametrize(
    ("bit_depth", "color_type", "row", "transparent_color", "expected"),
    [
        (16, 0, b"\x40\x40\xc0\xc0", b"", (64, 192)),
        (16, 0, b"\x40\x40\xc0\xc0", b"\x40\x40", (255, 192)),
        (8, 0, b"\x40\xc0", b"\x00\x40", (255, 192)),
        (4, 0, b"\x4c", b"\x00\x04", (255, 204)),
        (2, 0, b"\x60", b"\x00\x01", (255, 170)),
        (1, 0, b"\x40", b"", (0, 255)),
        (1, 0, b"\x40", b"\x00\x00", (255, 255)),
        (8, 2, b"\x40" * 3 + b"\xc0" * 3, b"\x00\x40" * 3, (255, 192)),
        (16, 2, b"\x40\x11" * 3 + b"\xc0\xc0" * 3, b"\x40\x11" * 3, (255, 192)),
        (8, 4, b"\x00\x00\x00\x80", b"", (255, 127)),
        (16, 4, b"\0\0\0\0\0\0\x80\x80", b"", (255, 127)),
        (8, 6, b"\0\0\0\0\0\0\0\x80", b"", (255, 127)),
    ],
)
def test_png_bit_depth_is_rescaled_and_transparency_becomes_white(
    tmp_path, bit_depth, color_type, row, transparent_color, expected
):
    extra_chunks = make_png_chunk(b"tRNS", transparent_color) if transparent_color else b""
    (tmp_path / "a").write_bytes(make_png(2, 2, bit_depth, color_type, [row, row], extra_chunks))
    pixels = to_uint8(dd.read_image(tmp_path / "a", make_identity_model((1, 2, 2))))
    assert pixels[0, 0, 0].tolist() == list(expected)


def test_icc_profile_is_applied_unless_corrupt(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = (
        srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    )
    UPRIGHT_IMAGE.save(tmp_path / "swapped.png", icc_profile=swapped_profile)
    UPRIGHT_IMAGE.save(tmp_path / "corrupt.png", icc_profile=b"not a profile")
    assert (
        np.abs(read_quadrant_colors(tmp_path / "swapped.png") - QUADRANT_COLORS[..., ::-1]).max()
        <= 2
    )
    assert np.array_equal(read_quadrant_colors(tmp_path / "corrupt.png"), QUADRANT_COLORS)


@pytest.mark.parametrize(("gamma", "expected"), [(100_000, 188), (45_455, 128)])
def test_png_gamma_is_applied(tmp_path, gamma, expected):
    info = PngImagePlugin.PngInfo()
    info.add(b"gAMA", struct.pack(">I", gamma))
    Image.new("L", (32, 32), 128).save(tmp_path / "a.png", pnginfo=info)
    assert np.abs(read_quadrant_colors(tmp_path / "a.png") - expected).max() <= 2


def test_image_is_center_cropped_and_downscaled_without_aliasing(tmp_path):
    pixels = np.zeros((640, 1500), np.uint8)
    pixels[:, 380:1120:2] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert dd.read_image(tmp_path / "a.png", GRAYSCALE_MODEL).abs().max() < 0.05


@given(st.integers(0, 1000), st.sampled_from([RGB_MODEL, GRAYSCALE_MODEL]))
def test_data_url_round_trip_is_lossless(seed, model):
    pixels = torch.randint(256, (1, *model.shape), generator=torch.manual_seed(seed))
    x = pixels / 127.5 - 1
    assert torch.equal(from_data_url(to_data_url(dd.to_image(x[0])), model.shape), x)


@pytest.mark.parametrize("image_format", COMMON_FORMATS)
def test_truncated_file_is_rejected(tmp_path, image_format):
    Image.effect_noise((128, 128), 60).convert("RGB").save(buffer := io.BytesIO(), image_format)
    (tmp_path / "half").write_bytes(buffer.getvalue()[: buffer.tell() // 2])
    with pytest.raises(ValueError, match=r"half is .*truncated"):
        dd.read_image(tmp_path / "half", RGB_MODEL)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an image"),
        (b"dear diary", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        # These have no pixel data, so the message shows that they are rejected before decoding.
        (make_png(11_000, 11_000, 8, 0, []), "more than 120 megapixels"),
        (make_png(60_000, 60_000, 8, 0, []), "more than 120 megapixels"),
        (make_png(1, 200_000, 8, 0, []), "at most 100000 pixels, got 1 × 200000"),
        (None, "larger than 50 MB"),
    ],
)
def test_unsupported_or_oversized_file_is_rejected_with_reason(tmp_path, content, message):
    (tmp_path / "a.png").write_bytes(bytes(50_000_001) if content is None else content)
    with pytest.raises(ValueError, match=message):
        dd.read_image(tmp_path / "a.png", RGB_MODEL)


MEMORY_MEASUREMENT_SCRIPT = """
import sys, threading, psutil, ddim_demo as dd
from ddim_demo.cli.process import configure_allocators
configure_allocators()
def read_image():
    dd.read_image(sys.argv[1], dd.wrap(lambda x, t: x, dd.Schedule.linear(), (3, 64, 64)))
initial_rss = psutil.Process().memory_info().rss
read_image()
threads = [threading.Thread(target=read_image) for _ in range(2)]
for thread in threads: thread.start()
for thread in threads: thread.join()
peak_rss = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
print(peak_rss * 1024 - initial_rss, psutil.Process().memory_info().rss - initial_rss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Requires /proc.")
@pytest.mark.slow
def test_largest_image_uses_under_700_mb_and_releases_memory(tmp_path):
    Image.new("RGBA", (12_000, 10_000), (9, 99, 199, 128)).save(
        tmp_path / "a.png", compress_level=1
    )
    process = run_python(MEMORY_MEASUREMENT_SCRIPT, tmp_path / "a.png")
    peak_bytes, retained_bytes = map(int, process.stdout.split())
    assert peak_bytes < 700e6 and retained_bytes < 100e6


def test_progressive_jpeg_has_lower_megapixel_limit(tmp_path):
    Image.new("L", (9000, 8000)).save(tmp_path / "a.jpg", progressive=True)
    with pytest.raises(ValueError, match="64 megapixels, the limit for progressive JPEG"):
        dd.read_image(tmp_path / "a.jpg", RGB_MODEL)


@given(
    st.integers(1, 90), st.integers(1, 90), st.integers(1, 8), st.sampled_from([(8, 8), (6, 12)])
)
def test_strip_conversion_matches_pillow_on_full_image(width, height, orientation, size):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file, "PNG", exif=exif)
    expected = ImageOps.fit(
        ImageOps.exif_transpose(Image.open(file)), size, Image.Resampling.LANCZOS
    )
    with mock.patch("ddim_demo.images.decoding.STRIP_PIXEL_COUNT", 300):
        actual = decode_image(file, "a.png", size)
    # Equality must be exact, since a training state stores a digest of the decoded pixels.
    assert np.array_equal(actual, expected)


def test_downscaling_during_conversion_matches_full_resolution(tmp_path, monkeypatch):
    Image.effect_mandelbrot((1000, 800), (-2, -1, 1, 1), 30).save(tmp_path / "a.png")
    expected = dd.read_image(tmp_path / "a.png", RGB_MODEL)
    monkeypatch.setattr("ddim_demo.images.decoding.MAX_FULL_RESOLUTION_PIXEL_COUNT", 100)
    monkeypatch.setattr("ddim_demo.images.decoding.STRIP_PIXEL_COUNT", 7100)
    assert (dd.read_image(tmp_path / "a.png", RGB_MODEL) - expected).abs().max() < 0.03


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"junk", b"MM\0*\0\0\0\x08\0\1\1\x12\0\3" + bytes(12)])
def test_corrupt_exif_is_ignored(tmp_path, image_format, exif):
    UPRIGHT_IMAGE.save(tmp_path / "a", image_format, exif=b"Exif\0\0" + exif)
    assert np.abs(read_quadrant_colors(tmp_path / "a") - QUADRANT_COLORS).max() <= 5


def test_small_image_does_not_acquire_large_image_lock():
    url = to_data_url(UPRIGHT_IMAGE.resize((32, 32)))
    with ThreadPoolExecutor(1) as executor, decoding._large_image_lock:
        assert executor.submit(from_data_url, url, RGB_MODEL.shape).result(20).shape == (
            1,
            3,
            32,
            32,
        )


def test_heif_has_lower_megapixel_limit(tmp_path, monkeypatch):
    UPRIGHT_IMAGE.save(tmp_path / "a.heic")
    monkeypatch.setitem(decoding.MAX_MEGAPIXELS_BY_FORMAT, "HEIF", 0.01)
    with pytest.raises(ValueError, match=r"0\.01 megapixels, the limit for HEIF"):
        dd.read_image(tmp_path / "a.heic", RGB_MODEL)


HEIF_REGISTRATION_SCRIPT = """
import sys, ddim_demo as dd
from PIL import Image
image = dd.read_image(sys.argv[1], dd.wrap(lambda x, t: x, dd.Schedule.linear(), (3, 64, 64)))
print(*image.shape, "HEIF" in Image.OPEN)
"""


@pytest.mark.slow
def test_heif_decodes_without_registering_pillow_plugin(tmp_path):
    UPRIGHT_IMAGE.save(tmp_path / "a.heic")
    process = run_python(HEIF_REGISTRATION_SCRIPT, tmp_path / "a.heic")
    assert process.stdout.split() == ["1", "3", "64", "64", "False"], process.stderr


def test_heif_reference_image_is_protected_from_overwriting(tiny, tmp_path):
    # More images than the figure embeds, since embedded images are protected separately.
    for index, image in enumerate(make_disc_images(20, 0)):
        dd.to_image(image).save(tmp_path / f"{index}.png", "HEIF")
    figure = dd.quality(tiny, {"DDIM": dd.DDIM}, data=tmp_path, steps=[1], samples=8, calls=1)
    for path in tmp_path.glob("*.png"):
        content = path.read_bytes()
        with pytest.raises(ValueError, match="would replace the input"):
            figure.save(path)
        assert path.read_bytes() == content
