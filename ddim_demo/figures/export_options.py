"""Options that select the exported part of a scene and its appearance."""

from dataclasses import replace

from pydantic import BaseModel, ValidationError, field_validator

from ddim_demo.figures.scene import PanelRow, Scene
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import ENGLISH, LANGUAGES, join_with_commas, tr
from ddim_demo.utils.validation import (
    CONTROL_CHARACTERS,
    ParameterError,
    check_integer,
    describe_choices,
    describe_single_line,
    get_first_failure,
    make_value_error,
    parse_language,
    quote_value,
    reraise_as_parameter_error,
)

MAX_TITLE_LENGTH = 200
# Each option's name and constraint, as error messages state them.
OPTION_CONSTRAINTS = {
    "moment": (tr("The moment"), tr("a number, such as the timestep 499")),
    "panel": (tr("The panel"), tr("a positive integer")),
    "title": (tr("The title"), describe_single_line(MAX_TITLE_LENGTH)),
    "dark": ("dark", tr("true or false")),
    "lang": (tr("The language"), describe_choices(LANGUAGES)),
}


class ExportOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The options of an export. The field names are also flags and record keys.

    Attributes:
        moment: A player position. None exports the tab's summary.
        panel: A 1-based index in the page's reading order. None exports all panels.
        title: Replaces the scene's title unless it is None. An empty string omits the title.
        dark: Whether to use the dark theme.
        lang: A language code, one of `LANGUAGES`.
    """

    moment: float | None = None
    panel: int | None = None
    title: str | None = None
    dark: bool = False
    lang: str = ENGLISH

    @field_validator("lang")
    @classmethod
    def _validate_language(cls, language_tag: str) -> str:
        return parse_language(language_tag)

    @classmethod
    def from_values(cls, **values: object) -> "ExportOptions":
        """Validate user-supplied `values`.

        Raises:
            ParameterError: If a value is invalid.
            UserError: If a name is not an option.
        """
        try:
            options = cls.model_validate(values)
        except ValidationError as error:
            name = get_first_failure(error).field
        else:
            title = options.title or ""
            if len(title) > MAX_TITLE_LENGTH or CONTROL_CHARACTERS.search(title):
                name = "title"
            elif options.panel is not None and options.panel < 1:
                name = "panel"
            else:
                return options
        if name not in OPTION_CONSTRAINTS:
            raise UserError(
                tr(
                    "There is no option {name}. The options are {choices}.",
                    name=quote_value(name),
                    choices=join_with_commas(OPTION_CONSTRAINTS),
                )
            )
        label, constraint = OPTION_CONSTRAINTS[name]
        message = str(make_value_error(label, constraint, values[name]))
        raise ParameterError(message, name, values[name], constraint)

    def merge_values(self, **values: object) -> "ExportOptions":
        """Return a validated copy in which `values` override the current options."""
        return self.from_values(**self.model_dump() | values)

    def select_panel_rows(self, scene: Scene) -> list[PanelRow]:
        """Return the panel rows of `scene` that a static figure shows.

        Raises:
            ParameterError: If `panel` is out of range, or `moment` is set and there is no player.
        """
        keyframe, panels = scene.get_keyframe(self.moment), scene.list_panels(self.moment)
        if self.moment is not None and not keyframe:
            message = tr(
                "moment={moment:g} selects a player position, but this figure has no player.",
                moment=self.moment,
            )
            raise ParameterError(message, "moment", self.moment)
        if self.panel:
            with reraise_as_parameter_error("panel", self.panel):
                check_integer(tr("The panel"), self.panel, 1, len(panels))
            return [[panels[self.panel - 1]]]
        if keyframe and self.moment is not None:
            return [keyframe.panels]
        return list(scene.static_rows or scene.panel_rows)

    def crop_scene(self, scene: Scene) -> Scene:
        """Reduce `scene` to the selected panel. A panel of the player keeps its keyframes."""
        if not self.panel:
            return scene
        selected_panel = self.select_panel_rows(scene)[0][0]
        selected_keyframe = scene.get_keyframe(self.moment)
        player_panels = selected_keyframe.panels if selected_keyframe else []
        indices = [index for index, panel in enumerate(player_panels) if panel is selected_panel]
        keyframes = [
            replace(keyframe, panels=[keyframe.panels[index]])
            for index in indices
            for keyframe in scene.keyframes
        ]
        return Scene(
            scene.title,
            [] if keyframes else [[selected_panel]],
            keyframes=keyframes,
            conclusion=scene.panel_conclusion,
            is_ping_pong=scene.is_ping_pong and bool(keyframes),
        )
