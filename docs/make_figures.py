"""Draw the README's clip of the games."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

import marl_envs as me

DOCS = Path(__file__).parent
GAMES = {
    "pettingzoo:mpe/simple_tag": "MPE",
    "lbforaging:10x10-3p-3f": "Level-Based Foraging",
    "rware:tiny-4ag": "RWARE",
    "overcooked:cramped_room": "Overcooked",
    "smax:2s3z": "SMAX",
}
STEPS, SIDE = 40, 168


def games() -> None:
    """Film random play in a torch game of each family, side by side."""
    clips = []
    for name in GAMES:
        env = me.make(name, seed=0, **({} if name.startswith("smax") else {"backend": "torch"}))
        clips.append(me.record(env, None, episodes=STEPS, max_steps=STEPS, seed=0)[:STEPS])
    pictures = []
    for step in range(STEPS):
        picture = Image.new("RGB", (SIDE * len(GAMES), SIDE + 20), "white")
        for column, (title, clip) in enumerate(zip(GAMES.values(), clips, strict=True)):
            tile = ImageOps.pad(Image.fromarray(clip[step]), (SIDE - 8, SIDE - 8), color="white")
            picture.paste(tile, (column * SIDE + 4, 4))
            ImageDraw.Draw(picture).text(((column + 0.5) * SIDE, SIDE + 8), title, "black", anchor="mm", font_size=13)
        pictures.append(picture)
    pictures[0].save(DOCS / "images" / "games.gif", save_all=True, append_images=pictures[1:], duration=150, loop=0)


if __name__ == "__main__":
    games()
